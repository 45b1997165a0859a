"""The tutorial and the reference's examples as they stand, and the API's promises."""

import contextlib
import json
import logging
import re
import shutil
import signal
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import own_photos
import pytest
import runs
import write_reference
from PIL import Image

import sgcap_jax
from sgcap_jax import UserError, data, decoding, experiment, inference, models, tasks

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
EXAMPLES = {
  f"{module}.{name}": text
  for module, name, value in write_reference.public_names()
  if callable(value)
  for title, text in write_reference.sections(value)
  if title == "Example"
}
SETTINGS = own_photos.CHEAP | {
  "data.val_fraction": 0.25,
  "data.test_fraction": 0.25,
  "train.cross_entropy.epochs": 200,
  "train.cross_entropy.validate_every": 100,
  "train.self_critical.epochs": 1,
  "decode.length_penalty": 0,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory, lengthy):
  """A folder with `photos`, and a `run` that was trained as from a notebook."""
  folder = tmp_path_factory.mktemp("home")
  captions = own_photos.write(folder / "photos", count=16)
  Image.open(next(iter(captions))).save(folder / "photo.jpg", quality=100)

  def refuse(*_):
    raise AssertionError("A signal's handler was replaced.")

  with (
    pytest.MonkeyPatch.context() as patch,
    (folder / "stderr").open("w") as stream,
    contextlib.redirect_stderr(stream),
  ):
    patch.setattr(signal, "signal", refuse)
    patch.setattr(logging.root, "handlers", [])
    config = experiment.load_config("custom.py", SETTINGS)
    config.data.root = str(folder / "photos")
    run = experiment.train(config, folder / "run")
    handlers = list(logging.root.handlers)
  return types.SimpleNamespace(
    path=folder, captions=captions, run=run, handlers=handlers
  )


@pytest.fixture
def copy(home, tmp_path):
  return shutil.copytree(home.run.workdir, tmp_path / "run")


@pytest.fixture(scope="module")
def captioner(home):
  return inference.load(home.run)


@pytest.mark.usefixtures("lengthy")
def test_the_tutorial(tmp_path, monkeypatch, no_java):
  captions = own_photos.write(tmp_path / "photos")
  monkeypatch.chdir(tmp_path)
  names = {"__name__": __name__}
  for block in BLOCKS:
    assert len(block.splitlines()) < 40
    assert not re.search(r"[ .]_[a-z]", block), "only public names"
    exec(block.replace("timm/resnet18.a1_in1k", "tiny"), names)
  said = [x.caption for x in names["captioner"](list(captions))]
  assert said == [text.lower().rstrip(".") for text in captions.values()]
  assert len(names["ranked"]) == 10
  assert names["ranked"][0][1] == names["examples"][0].captions[0]
  np.testing.assert_allclose(names["on_regions"].sum(-1), 1, rtol=1e-5)
  assert names["means"]["loss"] < 0.3
  first, *_, last = names["logged"]
  assert last["loss"] < 0.2 * first["loss"] and 0 < last["loss/state"] < 0.5


@pytest.fixture(scope="module")
def given(home):
  """What the reference says that its examples have."""
  graph = data.Graph.from_relations(["dog", "sofa"], [("dog", "on", "sofa")])
  features = np.random.default_rng(0).normal(size=(8, 3, 4)).astype(np.float32)
  examples = [data.Example(["A dog.", "A sofa."], x, graph=graph) for x in features]
  dataset = data.Dataset(examples, label_vectors=4)
  encoder, batch = models.GatedGCN(len(dataset.labels), 4, 1), dataset.load([0, 1])
  model = models.CombinedCaptioner(len(dataset.vocabulary), 4, encoder=encoder)
  params = jax.jit(tasks.Captioning(model).init)(jax.random.key(0), batch)
  decoder = decoding.Decoder(model, params)
  names = {x: getattr(sgcap_jax, x) for x in write_reference.MODULES if x != "main"}
  names |= dict(jax=jax, jnp=jnp, np=np, optax=optax, __name__=__name__)
  names |= dict(dataset=dataset, references=dataset.references(), batch=batch)
  names |= dict(model=model, params=params, decoder=decoder)
  image = jax.tree.map(lambda x: x[0], tasks.Captioning(model).inputs(batch))
  names["regions"], names["graph"] = image
  line = {"image_id": "shot0", "objects": [{"label": "disc"}], "relations": []}
  (home.path / "graphs.jsonl").write_text(json.dumps(line))
  return names | {"encoding": decoder.encode(batch.regions, batch.graph)}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_references_example_runs(home, given, copy, monkeypatch, no_java, name):
  for file in ("photos", "photo.jpg", "graphs.jsonl"):
    (copy.parent / file).symlink_to(home.path / file)
  monkeypatch.chdir(copy.parent)
  exec(EXAMPLES[name], dict(given))


def test_a_notebook_keeps_its_logging_and_gets_no_progress_lines(home):
  lines = (home.path / "stderr").read_text().splitlines()
  assert len(lines) == 1 and "cannot tell checkpoints apart" in lines[0]
  assert home.handlers == []
  log = logging.getLogger("sgcap_jax")
  assert (log.handlers, log.level, log.propagate) == ([], logging.NOTSET, True)


def test_a_workdir_explains_itself(home):
  (start,) = home.run.starts()
  assert start["command"].split()[0] in sys.orig_argv[0]
  assert start["versions"]["jax"] == jax.__version__
  assert list(start["seconds"]) == [
    "prepare",
    "cross_entropy",
    "self_critical",
    "evaluate",
  ]
  assert (start["outcome"], start["parent"]) == ("finished", None)
  (log,) = home.path.glob("run/logs/*.log")
  assert "cross_entropy, step 200: validation score" in log.read_text()


def test_a_child_names_its_command_and_its_parent(home, sgcap, tmp_path):
  settings = {"train.init_from": home.run.workdir, "train.max_steps": 1}
  settings |= {"data.val_fraction": 0.25, "data.test_fraction": 0.25}
  settings |= own_photos.FINE_TUNING
  sgcap("train", *own_photos.command(home.path / "photos", tmp_path, settings))
  (start,) = experiment.open(tmp_path).starts()
  assert start["command"].startswith("sgcap train --config=configs/custom.py")
  assert start["parent"] == str(home.run.workdir)


def test_the_validation_loss_is_that_of_the_references(home, captioner):
  examples = home.run.dataset("val").examples
  photos = [home.path / "photos" / example.file_name for example in examples]
  log_probs = captioner.log_probs(photos, [x.captions[0] for x in examples])
  expected = -np.concatenate(log_probs).mean()
  assert home.run.history()[-1]["validation_loss"] == pytest.approx(expected, rel=1e-3)


def test_a_runs_batches_decode_to_its_captions(home):
  run, said = experiment.open(home.run), []
  for batch in run.batches("test", batch_size=3):
    decoder = decoding.Decoder(run.model, run.params)
    encoding = decoder.encode(batch.regions, batch.graph)
    tokens, _ = decoding.beam_search(decoder, encoding, max_length=11, beam_size=5)
    said += run.vocabulary.decode(tokens)
  assert said == list(run.captions("test").values()) and len(set(said)) > 1
  assert run.vocabulary.decode(run.vocabulary.encode("A red disc.")) == "a red disc"


def test_stored_scores_need_no_data_and_stand_for_no_other_settings(home, copy):
  stored = runs.read(copy / "config.json")
  stored["data"]["root"] = str(copy / "gone")
  runs.write(copy / "config.json", stored)
  assert experiment.open(copy).scores() == runs.read(copy / "results/test/scores.json")
  with pytest.raises(UserError, match="other"):
    experiment.open(copy, {"data.root": copy / "other"}).scores()
  stored["decode"]["beam_size"] = 1
  runs.write(copy / "config.json", stored)
  with pytest.raises(UserError, match="gone"):
    experiment.open(copy, {"data.dir": copy / "no stores"}).scores()
  assert experiment.open(copy).scores()["decoding"]["beam_size"] == 1


def test_a_run_keeps_its_checkpoint_when_training_finds_a_better(copy):
  later = copy / "checkpoints/self_critical"
  aside = later.rename(copy / "aside")
  early, before = experiment.open(copy), runs.read(copy / "results/test/scores.json")
  aside.rename(later)
  assert early.scores()["changes"] == ["the checkpoint is cross_entropy:200"]
  assert runs.read(copy / "results/test/scores.json") == before
  with pytest.raises(UserError, match="which a path would lose"):
    inference.load(early)


def test_any_kept_checkpoint_opens(home, copy, sgcap):
  kept = [(x.stage, x.step) for x in home.run.checkpoints()]
  assert kept == [("cross_entropy", 100), ("cross_entropy", 200), ("self_critical", 1)]
  for name, expected in {
    "cross_entropy": kept[1],
    "cross_entropy:100": kept[0],
    "cross_entropy:last": kept[1],
    "self_critical:best": kept[2],
    "last": kept[2],
  }.items():
    assert experiment.open(copy, checkpoint=name).checkpoint[:2] == expected
  early = experiment.open(copy, checkpoint="cross_entropy:100")
  assert not np.allclose(
    early.params["logits"]["bias"], home.run.params["logits"]["bias"]
  )
  scores = sgcap("evaluate", f"--workdir={copy}", "--checkpoint=cross_entropy:100")
  assert scores["changes"] == ["the checkpoint is cross_entropy:100"]
  assert early.scores() == scores
  assert runs.read(copy / "results/test/scores.json") == home.run.scores()
  with pytest.raises(UserError, match="It keeps: cross_entropy:100, cross_entropy:200"):
    inference.load(copy, checkpoint="cross_entropy:7")


def test_two_workdirs_are_compared(home, copy, sgcap, monkeypatch, capsys):
  rows = runs.read(file := copy / "results/test/captions.json")
  rows[1]["caption"] = "nothing \x1b[2J at all"
  runs.write(file, rows)
  arguments = ["compare", str(home.run.workdir), str(copy)]
  found = sgcap(*arguments)
  assert found["CIDEr"]["a"] == pytest.approx(home.run.scores()["CIDEr"])
  assert found["CIDEr"]["difference"] > 0 and "examples" not in found
  monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
  assert sgcap_jax.main.main(arguments) == 0
  shown = capsys.readouterr().out
  assert re.search(rf"^CIDEr +{found['CIDEr']['a']:.3f} ", shown, re.M)
  assert re.findall("^Image (.*)", shown, re.M) == [rows[1]["image_id"]]
  assert "nothing" in shown and "\x1b" not in shown


def test_a_list_gives_what_each_photograph_does(home, captioner):
  paths = [*home.captions, *home.captions][:19]  # more than a batch
  given = [
    str(paths[0]),
    Image.open(paths[1]),
    np.array(Image.open(paths[2])),
    *paths[3:],
  ]
  said = [found.caption for found in captioner(given)]
  assert said == [captioner(path).caption for path in paths] and len(set(said)) == 4
  assert captioner([]) == []
  with pytest.raises(UserError, match="array of uint8"):
    captioner(np.zeros((8, 8, 3)))


def test_the_best_captions_have_their_log_probs(home, captioner, sgcap):
  photo = next(iter(home.captions))
  found = captioner(photo, count=7)
  texts, totals = ([x[key] for x in found.captions] for key in ("caption", "log_prob"))
  assert len(set(texts)) == 7 and texts[0] == found.caption == captioner(photo).caption
  assert totals == sorted(totals, reverse=True)
  log_probs = captioner.log_probs(photo, texts)
  assert [len(x) for x in log_probs] == [len(text.split()) + 1 for text in texts]
  assert [x.sum() for x in log_probs] == pytest.approx(totals, abs=1e-4)
  line = sgcap("caption", f"--workdir={home.run.workdir}", "--count=7", photo)
  assert [x["caption"] for x in line["captions"]] == texts


def test_a_caption_that_is_cut_short_has_the_log_prob_of_its_text(home):
  brief, photo = (
    inference.load(home.run, {"decode.max_length": 3}),
    home.path / "photo.jpg",
  )
  (found,) = brief(photo, count=1).captions
  assert len(found["caption"].split()) == 3
  assert found["log_prob"] == pytest.approx(
    float(brief.log_probs(photo, found["caption"]).sum())
  )


def test_sampling_draws_anew_unless_seeded(home):
  sampler = inference.load(
    home.run, {"decode.method": "sample", "decode.temperature": 9}
  )
  photo = next(iter(home.captions))
  assert len({sampler(photo).caption for _ in range(6)}) > 1
  assert len({sampler(photo, seed=1).caption for _ in range(3)}) == 1
  assert sampler(photo, seed=1).caption != sampler(photo, seed=2).caption


def test_settings_are_checked_and_leave_the_config_alone():
  config = experiment.load_config("configs/demo.py")
  assert experiment.load_config(config, {"seed": np.int64(3)}).seed == 3
  assert config.seed == 0
  for settings, message in (
    ({"seed": 0.5}, "seed cannot be"),
    ({"sede": 1}, "mean seed"),
  ):
    with pytest.raises(UserError, match=message):
      experiment.load_config(config, settings)


@pytest.fixture(scope="module")
def early(home):
  """An export of the run's first checkpoint."""
  experiment.export(
    home.run, out := home.path / "early", checkpoint="cross_entropy:100"
  )
  return out


def test_an_ensemble_gives_a_word_the_mean_of_its_probabilities(home, captioner, early):
  ensemble = inference.load(home.run, ensemble=[early])
  photo, text = home.path / "photo.jpg", "a blue paper lies on disc"
  first, second, both = (
    x.log_probs(photo, text) for x in (captioner, inference.load(early), ensemble)
  )
  assert not np.allclose(first, second, atol=0.05)
  np.testing.assert_allclose(both, np.logaddexp(first, second) - np.log(2), atol=1e-3)


def test_the_caption_command_takes_an_ensemble_and_a_focus(
  home, captioner, early, sgcap
):
  photo, ensemble = home.path / "photo.jpg", inference.load(home.run, ensemble=[early])
  flags = f"--workdir={home.run.workdir}", f"--ensemble={early}", "--focus=red disc"
  (printed,) = sgcap("caption", *flags, "--count=1", photo)["captions"]
  focused, plain, alone = (
    model(photo, count=1, focus=focus).captions[0]
    for model, focus in [
      (ensemble, "red disc"),
      (ensemble, None),
      (captioner, "red disc"),
    ]
  )
  assert printed == focused and "red disc" in printed["caption"]
  assert printed["log_prob"] not in (plain["log_prob"], alone["log_prob"])
