"""Runs of the pretrained captioner, and captions without a run, on a tiny SmolVLM."""

import json
import logging
import types

import jax
import jobs
import numpy as np
import own_photos
import pytest
import random_networks
import runs
import safetensors.numpy
import tiny_smolvlm
from stand_ins import hub

from sgcap_jax import UserError, experiment, inference, main, metrics
from sgcap_jax._pipeline import peft_files
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs.workdir import STAGES
from sgcap_jax._runtime.checkpoints import Checkpoints

CAPTION = "A {} disc lies on paper."
COMMIT = "c" * 40


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
  return tiny_smolvlm.write(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smolvlm, lengthy):
  top = tmp_path_factory.mktemp("photos")
  captions = own_photos.write(top / "photos", CAPTION, count=24)
  settings = {
    "data.root": top / "photos",
    "data.dir": top / "data",
    "regions.backbone": smolvlm,
    "regions.dtype": "float32",
    "graphs.source": "none",
    "train.dtype": "float32",
    "train.skip_padding": False,  # Its steps take several times as long to compile.
    "train.log_every": 1,
    "train.self_critical.epochs": 1,
    "evaluate.metrics": "Bleu,CIDEr",
    "evaluate.batch_size": 4,
  }
  return types.SimpleNamespace(
    root=top / "photos", captions=captions, settings=settings
  )


def command(workdir, settings):
  return [
    "--config=configs/pretrained.py",
    f"--workdir={workdir}",
    *runs.flags(settings),
  ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, folder, lengthy):
  """A run that has learned the colours."""
  top = tmp_path_factory.mktemp("trained")
  settings = folder.settings | {
    "model.rank": 16,
    "train.cross_entropy.epochs": 100,
    "train.cross_entropy.learning_rate": 0.01,
    "train.self_critical.learning_rate": 1e-5,
  }
  assert main.main(command(top / "run", settings)) == 0
  green = next(path for path, text in folder.captions.items() if "green" in text)
  return types.SimpleNamespace(
    workdir=top / "run", green=green, captioner=inference.load(top / "run")
  )


def test_it_writes_the_training_captions_with_their_case_and_punctuation(
  trained, folder
):
  described = trained.captioner(list(folder.captions))
  assert [x.caption for x in described] == list(folder.captions.values())
  stages = {row["stage"] for row in experiment.open(trained.workdir).history()}
  assert stages == set(STAGES)


def test_validation_and_the_reward_count_words(trained):
  run = experiment.open(trained.workdir, {"decode.method": "greedy"})
  results = run.results("val")
  expected = metrics.score_captions(results.captions, results.references, "CIDEr")
  assert run.checkpoint.validation_score == pytest.approx(expected["CIDEr"], rel=1e-4)
  assert expected["CIDEr"] > 1 and results.scores["novel_captions"] == 0
  assert max(runs.logged(trained.workdir, "reward", "self_critical")) > 1


@pytest.mark.parametrize("method", ["greedy", "sample", "diverse", "consensus"])
def test_every_decoding_method(trained, method):
  settings = {"decode.method": method, "decode.voters": 4, "decode.temperature": 0.3}
  captioner = inference.load(trained.workdir, settings)
  count = 1 if method == "greedy" else 2
  described = captioner(trained.green, count=count, seed=0)
  assert described.caption == CAPTION.format("green")
  best = described.captions[0]
  log_probs = captioner.log_probs(trained.green, best["caption"])
  assert log_probs.sum() == pytest.approx(best["log_prob"], abs=1e-3)
  assert len(log_probs) == 8 and log_probs.sum() > -1


def test_a_focus_is_read_as_text_and_may_have_any_word(trained):
  seen = trained.captioner.perceive(trained.green)
  plain, focused = (
    trained.captioner(seen, count=1, focus=x).captions[0]["log_prob"]
    for x in (None, "zebra, on, Mars")
  )
  assert plain != focused


def test_a_caption_that_is_cut_off_is_announced(trained, caplog):
  captioner = inference.load(trained.workdir, {"decode.max_length": 4})
  with caplog.at_level(logging.WARNING):
    assert captioner(trained.green).caption == "A green disc lies"
    assert "1 of 1 captions reached decode.max_length=4" in caplog.text
    caplog.clear()
    trained.captioner(trained.green)
    assert "reached" not in caplog.text


def test_an_export_holds_the_adapter_alone(trained, tmp_path, smolvlm, sgcap):
  sgcap("export", f"--workdir={trained.workdir}", f"--out={tmp_path}", "--peft")
  ours = safetensors.numpy.load_file(tmp_path / "model.safetensors")
  assert {name.rpartition("/")[0] for name in ours} == tiny_smolvlm.MATRICES.keys()
  theirs = safetensors.numpy.load_file(tmp_path / peft_files.FILES[1])
  assert theirs.keys() == tiny_smolvlm.adapter().keys()
  assert "do_image_splitting=False" in (tmp_path / "README.md").read_text()
  for file in tmp_path.rglob("*.*"):
    assert str(smolvlm).encode() not in file.read_bytes()
  exported = inference.load(tmp_path, {"regions.backbone": smolvlm})
  assert exported(trained.green).caption == CAPTION.format("green")


def test_the_peft_files_are_those_that_the_reference_loaded(tmp_path):
  config = experiment.load_config("pretrained.py")
  config.regions.backbone += f"@{COMMIT}"
  config.model.update(rank=tiny_smolvlm.RANK, alpha=tiny_smolvlm.ALPHA)
  peft_files.write(config, tiny_smolvlm.adapter_params(), tmp_path)
  tensors = safetensors.numpy.load_file(tmp_path / peft_files.FILES[1])
  jax.tree.map(np.testing.assert_array_equal, tensors, tiny_smolvlm.adapter())
  settings = runs.read(tmp_path / peft_files.FILES[0])
  assert (settings["r"], settings["lora_alpha"], settings["revision"]) == (2, 6, COMMIT)


def test_the_report_has_each_words_attention_over_the_image(trained, tmp_path):
  experiment.report(trained.workdir, tmp_path / "report.html", count=1)
  page = (tmp_path / "report.html").read_text()
  content = page.partition('id="content">')[2].partition("</script>")[0]
  (image,) = json.loads(content)["images"]
  assert " ".join(image["words"]) in image["references"]
  attention = np.array(image["attention"]["regions"])
  assert attention.shape == (6, 4)
  np.testing.assert_allclose(attention.sum(axis=1), 1, atol=1e-3)


def test_it_is_fine_tuned_and_compared_and_joins_no_ensemble(trained, folder, tmp_path):
  own_photos.write(tmp_path / "new", "A {} disc.", count=12, first=100)
  settings = folder.settings | {"data.root": tmp_path / "new", "train.max_steps": 1}
  settings |= {"train.init_from": trained.workdir, "train.self_critical.epochs": 0}
  child = experiment.train("pretrained.py", tmp_path / "child", settings)
  with pytest.raises(UserError, match=r"Use configs/pretrained\.py"):
    experiment.load_config("custom.py", settings)
  parent = experiment.open(trained.workdir)
  jax.tree.map(
    lambda *x: np.testing.assert_allclose(*x, atol=0.01), child.params, parent.params
  )
  first = experiment.open(trained.workdir, checkpoint="cross_entropy")
  assert experiment.compare(parent, first, metrics="CIDEr")["CIDEr"]["a"] > 1
  with pytest.raises(UserError, match="cannot be a member of an ensemble"):
    inference.load(trained.workdir, ensemble=[trained.workdir])


@pytest.fixture(scope="module")
def short(folder, trained):
  """A few steps of each stage, whose samples are neither all right nor all wrong."""
  return folder.settings | {
    "train.init_from": trained.workdir,
    "train.batch_size": 8,
    "train.skip_padding": True,
    "train.checkpoint_every": 2,
    "train.cross_entropy.epochs": 2,
    "train.self_critical.task.temperature": 2,
    "decode.method": "greedy",
  }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, short):
  workdir = tmp_path_factory.mktemp("unbroken") / "run"
  jobs.run(command(workdir, short)).scores()
  return workdir


def test_eight_devices_give_the_losses_of_one(unbroken, short, tmp_path):
  jobs.run(command(tmp_path, short), devices=8).scores()
  for stage in STAGES:
    expected = runs.logged(unbroken, "loss", stage)
    assert len(set(expected)) > 2
    np.testing.assert_allclose(
      runs.logged(tmp_path, "loss", stage), expected, rtol=1e-3
    )


def test_a_killed_run_resumes_exactly(unbroken, short, tmp_path):
  arguments = command(tmp_path, short)
  killed = jobs.run(arguments, faults=[jobs.fault(jobs.STEP, "SIGKILL", call=5)])
  assert killed.status == -9
  resumed = jobs.run(arguments)
  assert "Chosen for these data" not in resumed.err
  assert resumed.scores() and "resuming after step" in resumed.err
  for stage in STAGES:
    saved = [Checkpoints(x / "checkpoints" / stage) for x in (tmp_path, unbroken)]
    weights = [x.params(x.steps()[0]) for x in saved]
    jax.tree.map(np.testing.assert_array_equal, *weights)


def test_the_limits_of_training_and_validation_leave_the_test_split_whole(folder):
  def sizes(**limits):
    limits = {f"data.{key}": x for key, x in limits.items()}
    settings = folder.settings | limits | {"data.val_fraction": 0.25}
    prepared = experiment.prepare("pretrained.py", settings)
    splits = map(prepared.dataset, ("train", "val", "test"))
    return [{x.image_id for x in split.examples} for split in splits]

  train, val, test = sizes()
  few, one, same = sizes(max_train_images=5, max_val_images=1)
  assert (len(few), len(one)) == (5, 1) and few < train and one < val and same == test


def test_without_a_training_image_the_base_is_scored(folder, tmp_path, sgcap):
  arguments = command(tmp_path / "run", folder.settings | {"data.max_train_images": 0})
  scores = sgcap(*arguments)
  assert scores["splits"]["train"] == 0 and scores["checkpoint"]["step"] == 0
  assert sgcap(*arguments) == scores
  captions = experiment.open(tmp_path / "run").captions().values()
  assert all(text.startswith(("A", "T", "S")) for text in captions)
  flags = f"--workdir={tmp_path / 'run'}", f"--out={tmp_path / 'out'}"
  assert "nothing to export" in sgcap("export", *flags, fails=True)
  scratch = own_photos.command(folder.root, tmp_path / "scratch")
  assert "only a pretrained" in sgcap(
    *scratch, "--config.data.max_train_images=0", fails=True
  )


def test_another_data_set_is_scored_whole_whatever_the_limits(folder, tmp_path):
  settings = folder.settings | {"data.max_train_images": 0, "data.max_val_images": 1}
  run = experiment.train("pretrained.py", tmp_path / "run", settings)
  own_photos.write(tmp_path / "other", CAPTION, count=16, first=100)
  assert (
    experiment.evaluate(run, settings={"data.root": tmp_path / "other"})["images"] == 16
  )
  same = experiment.evaluate(run, settings={"regions.dtype": "bfloat16"})
  assert same["images"] == run.scores()["images"]
  with pytest.raises(UserError, match="has learned nothing"):
    experiment.train(
      "pretrained.py",
      tmp_path / "child",
      folder.settings | {"train.init_from": run.workdir},
    )


def test_it_does_not_start_from_a_captioner_of_another_kind(own_workdir):
  with pytest.raises(UserError, match=r"Use configs/custom\.py"):
    experiment.load_config("pretrained.py", {"train.init_from": own_workdir})


def test_a_users_graphs_are_in_the_prompt(folder, tmp_path):
  settings = folder.settings | {"graphs.source": "files", "graphs.files": tmp_path}
  config = resolve.fitted(experiment.load_config("pretrained.py", settings))
  assert config.model.own_graph and config.train.graph_only
  settings |= {"model.own_graph": False}
  config = resolve.fitted(experiment.load_config("pretrained.py", settings))
  assert config.model.own_graph is False


def test_the_untrained_search_keeps_a_rule_that_the_user_turns_off(folder):
  for flags, expected in (({}, True), ({"model.one_sentence": False}, False)):
    settings = folder.settings | {"data.max_train_images": 0} | flags
    config = resolve.fitted(experiment.load_config("pretrained.py", settings))
    assert config.model.one_sentence is expected


def test_paragraphs_get_room_and_a_prompt_of_their_own(folder, tmp_path):
  paragraph = " ".join(["The {0} disc lies on paper and a table is under it."] * 17)
  own_photos.write(tmp_path, paragraph)
  short, long = (
    resolve.fitted(
      experiment.load_config("pretrained.py", folder.settings | {"data.root": root})
    )
    for root in (folder.root, tmp_path)
  )
  assert short.data.max_length == 8 and "one-sentence" in short.model.prompt
  assert "in detail" in long.model.prompt
  assert [resolve.for_devices(x, 1, "cpu").train.accumulate for x in (short, long)] == [
    1,
    4,
  ]
  assert long.decode.max_length > long.data.max_length > 256
  prepared = experiment.prepare(long)
  assert prepared.summary()["train"]["captions_cut_short"] == 0
  images = prepared.dataset("train")
  learned = prepared.vocabulary.decode(images.load(np.arange(1)).captions[0])
  assert learned == images.examples[0].captions


@pytest.fixture(scope="module")
def networks(tmp_path_factory, smolvlm):
  owl = random_networks.write_owl(tmp_path_factory.mktemp("owl"))
  detector = {"detector.weights": owl, "detector.image_size": 64}
  return detector | {"regions.backbone": smolvlm, "decode.max_length": 6}


def test_a_photograph_is_captioned_and_parsed_without_a_run(
  networks, folder, sgcap, tmp_path
):
  photo, flags = next(iter(folder.captions)), runs.flags(networks)
  line = sgcap("caption", photo, f"--draw={tmp_path}", *flags)
  assert line["caption"].startswith(("A", "T", "S")) and line["drawing"].endswith(
    ".png"
  )
  assert sgcap("parse", photo, *flags)["objects"] == line["objects"]
  captioner = inference.load(settings=networks)
  seen = captioner.perceive(photo)
  assert captioner(seen).caption == line["caption"]
  assert captioner(seen, count=2).caption == line["caption"]
  edited = captioner(seen, graph={"triples": ["zebra, on, Mars"]})
  assert [x["label"] for x in edited.objects] == ["zebra", "mars"]
  other = inference.load(settings=networks | {"model.first_words": "red"})
  assert other(photo).caption.startswith("red")
  assert "cannot change model.rank" in sgcap(
    "caption", photo, "--config.model.rank=2", fails=True
  )


def test_the_first_use_says_what_it_downloads(
  smolvlm, networks, monkeypatch, tmp_path, caplog
):
  settings = networks | {"regions.backbone": "lab/tiny"}
  with hub.serving({"lab/tiny": {COMMIT: smolvlm}}, {"main": COMMIT}) as (
    url,
    requests,
  ):
    hub.direct_client(monkeypatch, url, tmp_path)
    inference.load(settings=settings)
    assert caplog.text.count("Downloading lab/tiny from Hugging Face, once: 0.") == 1
    requests.clear()
    inference.load(settings=settings)
    assert caplog.text.count("Downloading") == 1 and not requests


@pytest.mark.parametrize("kind", ["unknown", "unreachable", "siglip", "damaged"])
def test_a_wrong_model_is_named_before_any_work(
  kind, smolvlm, folder, monkeypatch, tmp_path, sgcap
):
  name = "lab/absent"
  if kind in ("siglip", "damaged"):
    (name := tmp_path / kind).mkdir()
    random_networks.write_vit(name, kind) if kind == "siglip" else tiny_smolvlm.write(
      name
    )
    (name / "tokenizer.json").write_text("{")
  settings = {"regions.backbone": name, "data.dir": tmp_path / "data"}
  with hub.serving({"lab/tiny": {}}, {}) as (url, _):
    if kind == "unknown":
      hub.direct_client(monkeypatch, url, tmp_path / "hub")
    else:
      monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    for arguments in (
      command(tmp_path / "run", folder.settings | settings),
      ["caption", folder.root, f"--config.regions.backbone={name}"],
    ):
      assert str(name) in sgcap(*arguments, fails=True)
  assert not list(tmp_path.glob("data/sgcap_*"))


def test_the_published_models_caption_and_find_boxes(downloads, real_photos):
  cat = inference.load()(real_photos[2])
  assert cat.caption[0].isupper() and cat.caption.endswith(".")
  assert "cat" in [x["label"] for x in cat.objects]
  assert any("cat" in x["words"] for x in cat.grounding)
