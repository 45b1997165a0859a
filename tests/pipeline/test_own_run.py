"""A run on a dozen photographs: what it says, and what later commands may do to it."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import own_photos
import pytest
import runs
from own_photos import CHEAP, command
from PIL import Image

from sgcap_jax import UserError, experiment, inference, main
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs.outputs import Album
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax.data._store.store import Store

RUSSIAN = "Круг цвета {} лежит на столе."


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  top = tmp_path_factory.mktemp("own") / "thesis [draft]"
  captions = own_photos.write(top / "photos")
  assert main.main(command(top / "photos", top / "run[1]")) == 0
  return top / "photos", top / "run[1]", captions


@pytest.fixture
def root(trained):
  return trained[0]


@pytest.fixture
def workdir(trained, tmp_path):
  return shutil.copytree(trained[1], tmp_path / "run")


@pytest.fixture
def no_extraction(monkeypatch):
  write = Store.write

  def captions_only(self, *arguments, **options):
    assert "sgcap_captions" in str(self.path)
    write(self, *arguments, **options)

  monkeypatch.setattr(Store, "write", captions_only)


def said(workdir, photos):
  captioner = inference.load(workdir)
  return [captioner(photo).caption for photo in photos]


def edit(file, change):
  change(content := runs.read(file))
  runs.write(file, content)


def contents(folder):
  return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_describes_its_photographs(trained):
  _, workdir, captions = trained
  assert said(workdir, captions) == [x.lower().rstrip(".") for x in captions.values()]
  scores = runs.read(workdir / "results/test/scores.json")
  assert scores["splits"] == {"train": 10, "val": 1, "test": 1}
  assert scores["checkpoint"]["step"] == 300


def test_a_file_that_vanishes_before_it_is_drawn_costs_only_its_line(
  sgcap, root, workdir, tmp_path, monkeypatch
):
  files = [shutil.copy(root / f"shot{i}.png", tmp_path) for i in range(3)]
  add = Album.add

  def add_and_delete(self, file, drawing):
    if file.name == "shot0.png":
      os.remove(files[1])
    return add(self, file, drawing)

  monkeypatch.setattr(Album, "add", add_and_delete)
  flags = f"--workdir={workdir}", f"--draw={tmp_path}/drawn"
  assert "1 of 3 paths" in sgcap("caption", *flags, *files, fails=True)
  lines = [json.loads(line) for line in sgcap.out.splitlines()]
  assert ["drawing" in line for line in lines] == [True, False, True]
  assert "shot1.png" in lines[1]["error"]


def test_the_log_says_what_stands_in_for_the_score(sgcap, root, workdir):
  sgcap(*command(root, workdir))
  assert "In its place the last checkpoint is kept" in sgcap.err


def test_its_own_settings_go_on_with_it(sgcap, workdir):
  before = contents(workdir)
  scores = sgcap(f"--config={workdir}/config.json")
  assert scores == runs.read(workdir / "results/test/scores.json")
  assert contents(workdir) == before


def test_the_advice_on_other_settings_works(sgcap, root, workdir):
  error = sgcap(*command(root, workdir, CHEAP | {"seed": 5}), fails=True)
  (flag,) = shlex.split(error.split("own settings, give ")[1].split(". To")[0])
  assert sgcap(flag, f"--workdir={workdir}")["images"] == 1


@pytest.mark.parametrize("how", ["resume", "init_from", "evaluate"])
def test_other_features_are_refused_at_once_with_the_flags_to_give(
  sgcap, root, workdir, tmp_path, no_extraction, how
):
  other = {"regions.image_size": 64}
  arguments = {
    "resume": command(root, workdir, CHEAP | other),
    "init_from": command(root, tmp_path / "new", other | {"train.init_from": workdir}),
    "evaluate": ["evaluate", f"--workdir={workdir}", *runs.flags(other)],
  }[how]
  own_settings = shlex.quote(f"--config={workdir / 'config.json'}")
  advice = own_settings if how == "resume" else "--config.regions.image_size=32\n"
  assert f"give {advice}" in sgcap(*arguments, fails=True)


def test_other_sizes_and_captions_are_refused_before_any_feature(
  sgcap, workdir, tmp_path, no_extraction
):
  own_photos.write(other := tmp_path / "other", first=20)
  settings = {"train.init_from": workdir, "model.hidden": 12}
  error = sgcap(*command(other, tmp_path / "new", settings), fails=True)
  assert error.endswith("give --config.model.hidden=32\n")
  assert "changed: captions.csv" in sgcap(*command(other, workdir), fails=True)


@pytest.mark.usefixtures("lengthy")
def test_until_it_learns_a_child_says_the_same_and_then_says_both(
  sgcap, trained, workdir, tmp_path
):
  new = own_photos.write(other := tmp_path / "other", RUSSIAN, first=20)
  settings = {"train.init_from": workdir, "train.self_critical.epochs": 0}
  settings["evaluate.metrics"] = "Bleu"
  rate = "train.cross_entropy.learning_rate"
  still = {rate: 0, "train.max_steps": 1}
  sgcap(*command(other, tmp_path / "still", settings | still))
  assert said(tmp_path / "still", trained[2]) == said(workdir, trained[2])
  old, words = (
    runs.read(x / "vocabulary.json")["words"] for x in (workdir, tmp_path / "still")
  )
  assert words[: len(old)] == old
  assert set(words[len(old) :]) == {"круг", "цвета", "лежит", "на", "столе"}

  settings[rate] = CHEAP[rate]  # The default is for a model eight times as wide.
  arguments = command(other, child := tmp_path / "child", settings)
  scores = sgcap(*arguments)
  assert said(child, new) == [text.lower().rstrip(".") for text in new.values()]
  shutil.rmtree(workdir)
  assert sgcap(*arguments) == scores

  photos = [str(path) for path in new]
  call = [sys.executable, "-m", "sgcap_jax.main", "caption", f"--workdir={child}"]
  with subprocess.Popen(
    [*call, *photos * 100],
    stdout=subprocess.PIPE,
    stderr=subprocess.PIPE,
    env=os.environ | {"PYTHONIOENCODING": "cp1252"},
  ) as head:
    line = head.stdout.readline().decode()
    head.stdout.close()
    shown = filter(None, head.stderr.read().splitlines())
    assert all(x.startswith(b"caption: ") for x in shown)  # The bar, and no traceback.
  assert "круг цвета red" in line and json.loads(line)["file"] == photos[0]


@pytest.mark.usefixtures("lengthy")
def test_images_that_were_trained_on_are_never_scored(sgcap, workdir, tmp_path):
  held_out = {
    row["image_id"]
    for split in ("val", "test")
    for row in runs.read(workdir / f"results/{split}/captions.json")
  }
  resplit = {"data.split_seed": 1, "data.test_fraction": 0.8}
  scores = sgcap("evaluate", f"--workdir={workdir}", *runs.flags(resplit))
  (file,) = workdir.glob("results/test-*/captions.json")
  assert {row["image_id"] for row in runs.read(file)} <= held_out
  assert "have been trained on them" in scores["notes"][-1]

  # Under other names and captions, only their pixels tell, two generations on.
  for number, path in enumerate(own_photos.write(other := tmp_path / "other")):
    Image.open(path).save(other / f"x{number}.bmp")
  rows = "".join(f"x{number}.bmp,a round thing\n" for number in range(12))
  (other / "captions.csv").write_text("file_name,caption\n" + rows)
  own_photos.write(between := tmp_path / "between", first=20)
  quick = {"train.max_steps": 1, "train.self_critical.epochs": 0}
  quick["evaluate.metrics"] = "Bleu"
  sgcap(*command(between, tmp_path / "child", quick | {"train.init_from": workdir}))
  settings = quick | resplit | {"train.init_from": tmp_path / "child"}
  summary = sgcap("prepare", *command(other, tmp_path / "grandchild", settings))
  assert 0 < summary["val"]["images"] + summary["test"]["images"] <= 2


@pytest.mark.usefixtures("lengthy")
def test_a_child_that_has_seen_every_held_out_image_trains_unscored(
  sgcap, root, workdir, tmp_path
):
  held_out = [
    runs.read(workdir / f"results/{x}/captions.json") for x in ("val", "test")
  ]
  ids = {rows[0]["image_id"] for rows in held_out}
  names = [x.name for x in sorted(root.glob("*.png")) if x.stem not in ids]
  splits = ["val", "test", *["train"] * 8]
  table = tmp_path / "table.csv"
  rows = (f"{name},a disc,{split}\n" for name, split in zip(names, splits, strict=True))
  table.write_text("file_name,caption,split\n" + "".join(rows))
  settings = {"train.init_from": workdir, "data.captions": table, "train.max_steps": 1}
  settings["train.self_critical.epochs"] = 0
  scores = sgcap(*command(root, tmp_path / "child", settings))
  assert scores["images"] == 0 and "CIDEr" not in scores
  assert Workdir(tmp_path / "child").best().step == 1


def test_another_data_set_without_splits_is_scored_whole(sgcap, workdir, tmp_path):
  own_photos.write(other := tmp_path / "other", "A {} ball.", count=9, first=40)
  place = f"--workdir={workdir}", f"--config.data.root={other}"
  scores = sgcap("evaluate", *place, "--split=val")
  assert scores["images"] == 9 and "novel_captions" not in scores
  hashed = sgcap("evaluate", *place, "--split=val", "--config.data.val_fraction=0.22")
  assert hashed["images"] == 2


def test_a_run_whose_files_are_gone_reads_its_stores(sgcap, root, workdir):
  scores = runs.read(workdir / "results/test/scores.json")
  moved = root.rename(root.with_name("elsewhere"))
  try:
    again = sgcap("evaluate", f"--workdir={workdir}")
  finally:
    moved.rename(root)
  assert again["Bleu_1"] == scores["Bleu_1"] and "changes" not in again


@pytest.mark.parametrize(
  ("lengths", "least"),
  [([1, 9], 1), ([2, 9], 2), ([11, 12], 5), ([1] + [8] * 200, 4), ([90], 8)],
)
def test_captions_are_at_least_half_as_long_as_the_shortest(lengths, least):
  config = configs.from_file("configs/coco.py")
  fitted = resolve.with_min_length(config, ["word " * count for count in lengths])
  assert fitted.decode.min_length == least


def test_a_run_stores_the_least_length_of_its_captions(workdir):
  assert runs.read(workdir / "results/test/scores.json")["decoding"]["min_length"] == 3


def test_copies_across_given_splits_get_a_note(sgcap, tmp_path):
  own_photos.write(tmp_path, count=3)
  shutil.copy(tmp_path / "shot0.png", tmp_path / "shot2.png")
  rows = "shot0.png,a,train\nshot1.png,b,val\nshot2.png,c,test\n"
  (tmp_path / "captions.csv").write_text("file_name,caption,split\n" + rows)
  (note,) = sgcap("prepare", *command(tmp_path, tmp_path / "run"))["notes"]
  assert "copies of training photographs" in note and "shot2.png" in note


@pytest.mark.parametrize(
  ("name", "change", "message"),
  [
    ("vocabulary.json", lambda x: x["words"].sort(), "is not what the weights"),
    ("vocabulary.json", dict.clear, "is not as a run wrote it"),
    ("config.json", lambda x: x["model"].update(normalize=False), "model.normalize"),
    ("config.json", lambda x: x["model"].pop("normalize"), "model.normalize"),
    ("config.json", dict.clear, "is not as a run wrote it"),
    ("data.json", dict.clear, "is not as a run wrote it"),
  ],
)
def test_an_edited_file_is_refused_by_name(sgcap, root, workdir, name, change, message):
  edit(workdir / name, change)
  for arguments in (command(root, workdir), ["caption", f"--workdir={workdir}", root]):
    error = sgcap(*arguments, fails=True)
    assert f"{workdir / name} " in error and message in error


def test_a_file_that_is_only_saved_otherwise_still_belongs(root, workdir):
  for name in ("vocabulary.json", "config.json"):
    text = json.dumps(runs.read(workdir / name), indent=4, sort_keys=True)
    (workdir / name).write_text(text, "utf-8-sig", newline="\r\n")
  assert said(workdir, [root / "shot0.png"]) == ["a red disc lies on paper"]


def test_another_runs_checkpoint_is_refused(sgcap, workdir):
  notes = workdir / "checkpoints/cross_entropy/300/_CHECKPOINT_METADATA"
  edit(notes, lambda x: x["custom_metadata"].update(owner="another"))
  error = sgcap("evaluate", f"--workdir={workdir}", fails=True)
  assert "cross_entropy/300 was trained with other words" in error


def test_a_lost_checkpoint_is_named(sgcap, root, workdir):
  shutil.rmtree(lost := workdir / "checkpoints/cross_entropy/300")
  sgcap(*command(root, workdir))
  assert f"{lost}, which gave the earlier scores, is missing" in sgcap.err
  edit(
    lost / "_CHECKPOINT_METADATA", lambda x: x["custom_metadata"].update(best_step=7)
  )
  assert "cross_entropy/7, is missing" in sgcap(*command(root, workdir), fails=True)


@pytest.mark.usefixtures("lengthy")
def test_a_new_model_never_gets_an_old_ones_scores(sgcap, tmp_path):
  own_photos.write(root := tmp_path / "photos")
  arguments = command(root, tmp_path / "run", CHEAP | {"train.max_steps": 1})
  old = sgcap(*arguments)
  shutil.rmtree(tmp_path / "run/checkpoints")
  new = sgcap(*arguments, "--config.seed=1")
  assert "is missing" in sgcap.err and new["checkpoint"] == old["checkpoint"]
  assert new["weights"] != old["weights"]
  assert [*map(runs.read, tmp_path.glob("run/results/earlier/test-*/scores.json"))] == [
    old
  ]


def test_a_damaged_last_checkpoint_gives_way_to_the_one_before(sgcap, workdir):
  for file in workdir.glob("checkpoints/cross_entropy/300/**/d/*"):
    file.write_bytes(file.read_bytes()[:20])
  assert sgcap("evaluate", f"--workdir={workdir}")["checkpoint"]["step"] == 280
  assert "300 is damaged" in sgcap.err


def test_settings_are_inherited_once(workdir):
  config = configs.from_file("configs/custom.py")
  child = experiment.load_config(
    config, {"train.init_from": workdir, "model.dropout": 0.1}
  )
  assert (child.model.hidden, child.model.dropout) == (32, 0.1)
  assert experiment.load_config(child).model.dropout == 0.1


@pytest.mark.parametrize(
  ("caption", "schedule"), [("A {} disc.", (5e-4, 30)), (RUSSIAN, (2e-3, 150))]
)
def test_fine_tuning_is_gentle_if_the_words_are_known(
  workdir, tmp_path, caption, schedule
):
  own_photos.write(root := tmp_path / "other", caption)
  config = experiment.load_config(
    "custom.py", {"train.init_from": workdir, "data.root": root}
  )
  stage = resolve.fitted(config).train.cross_entropy
  assert (stage.learning_rate, stage.epochs) == schedule


def test_no_command_calls_what_stored_settings_name(sgcap, root, workdir, tmp_path):
  made = tmp_path / "made"
  spec = {"target": "os:makedirs", "name": str(made)}
  edit(workdir / "config.json", lambda x: x["model"].update(encoder=spec))
  for arguments in (
    ["caption", f"--workdir={workdir}", root],
    ["evaluate", f"--workdir={workdir}"],
    ["evaluate", f"--workdir={root.parent / 'run[1]'}", f"--ensemble={workdir}"],
    ["report", f"--workdir={workdir}", f"--out={tmp_path}/page.html"],
    [f"--config={workdir}/config.json", f"--workdir={tmp_path}/new"],
    command(root, tmp_path / "new", {"train.init_from": workdir}),
  ):
    assert "model.encoder.target='os:makedirs'" in sgcap(*arguments, fails=True)
  with pytest.raises(UserError, match="--trust=os"):
    inference.load(workdir)
  assert not made.exists()


def test_trust_lets_a_function_build_the_model(
  sgcap, root, workdir, tmp_path, monkeypatch
):
  (tmp_path / "maker.py").write_text(
    "from sgcap_jax import models\n"
    "def make(vocab_size, **rest): return models.CombinedCaptioner(vocab_size, **rest)"
  )
  monkeypatch.syspath_prepend(tmp_path)
  edit(workdir / "config.json", lambda x: x["model"].update(target="maker:make"))
  arguments = "caption", f"--workdir={workdir}", root / "shot0.png"
  assert "--trust=maker" in sgcap(*arguments, fails=True)
  caption = sgcap(*arguments, "--trust=maker")["caption"]
  assert inference.load(workdir, trust=["maker"])(arguments[-1]).caption == caption


@pytest.mark.usefixtures("lengthy")
def test_scoring_a_finished_run_otherwise_keeps_its_results(sgcap, root, workdir):
  before = contents(workdir)
  other = {"decode.beam_size": 2, "evaluate.metrics": "ROUGE_L"}
  scores = sgcap(*command(root, workdir, CHEAP | other))
  assert scores["decoding"]["beam_size"] == 2 and "ROUGE_L" in scores
  assert before.items() < contents(workdir).items()


@pytest.mark.usefixtures("lengthy")
def test_training_longer_keeps_the_earlier_results(sgcap, root, workdir):
  before = (workdir / "results/test/scores.json").read_bytes()
  scores = sgcap(*command(root, workdir, CHEAP | {"train.cross_entropy.epochs": 151}))
  assert scores == runs.read(workdir / "results/test/scores.json")
  (kept,) = workdir.glob("results/earlier/test-*/scores.json")
  assert scores["checkpoint"]["step"] == 302 and kept.read_bytes() == before


@pytest.mark.usefixtures("lengthy")
def test_rewritten_vectors_are_scored_again(sgcap, root, workdir, tmp_path):
  def distance(seed):
    words = ["disc", "lies", "paper", *own_photos.COLOURS]
    rows = np.random.default_rng(seed).normal(size=(len(words), 2))
    file.write_text(
      "".join(f"{w} {x} {y}\n" for w, (x, y) in zip(words, rows, strict=True))
    )
    return sgcap(*command(root, workdir, CHEAP | settings))["WMD"]

  file = tmp_path / "vectors.txt"
  settings = {
    "evaluate.metrics": "WMD",
    "evaluate.vectors": file,
    "decode.max_length": 4,
  }
  assert distance(0) != distance(1)


def test_scores_that_cannot_be_saved_are_printed(sgcap, workdir):
  expected = runs.read(workdir / "results/test/scores.json")
  shutil.rmtree(workdir / "results")
  (workdir / "results").touch()  # Permissions would not stop root.
  assert sgcap("evaluate", f"--workdir={workdir}") == expected
  assert "printed, but not saved" in sgcap.err


def test_a_report_replaces_only_its_own_page(sgcap, workdir, tmp_path):
  arguments = "report", f"--workdir={workdir}", f"--out={tmp_path}/page.html"
  assert sgcap(*arguments) == sgcap(*arguments)
  assert "page.html exists" in sgcap(*arguments, "--split=val", fails=True)
  (tmp_path / "page.html").write_text("mine")
  assert "page.html exists" in sgcap(*arguments, fails=True)
  assert (tmp_path / "page.html").read_text() == "mine"


def test_a_cut_log_is_named(sgcap, root, workdir, tmp_path):
  log = workdir / "metrics.jsonl"
  log.write_bytes(log.read_bytes()[:-9])
  report = "report", f"--workdir={workdir}", f"--out={tmp_path}/page.html"
  for arguments in (report, command(root, workdir)):
    assert f"of {log} is not as a run wrote it" in sgcap(*arguments, fails=True)


@pytest.mark.usefixtures("lengthy")
def test_cut_captions_are_counted_and_escape_codes_are_text(sgcap, tmp_path):
  own_photos.write(root := tmp_path / "photos", "a {} \x1b[2J disc lies on paper")
  settings = CHEAP | {"data.max_length": 3, "train.max_steps": 1}
  sgcap(*command(root, tmp_path / "run", settings))
  assert "10 of the 10 training captions are cut at data.max_length=3" in sgcap.err
  assert "\\u001b[2J disc" in sgcap.out and "\x1b" not in sgcap.out


def test_a_perceived_photograph_runs_no_network_again(root, workdir, monkeypatch):
  captioner, photos = inference.load(workdir), sorted(root.glob("*.png"))[:3]
  expected, seen = captioner(photos), captioner.perceive(photos)
  log_probs = captioner.log_probs(photos[1], expected[1].caption)
  assert len({x.caption for x in expected}) > 1
  assert captioner([seen[0], photos[1], seen[2]]) == expected

  monkeypatch.delattr(Perception, "extract")
  assert captioner(seen) == expected and captioner(seen[2]) == expected[2]
  again = captioner.log_probs(seen[1], expected[1].caption)
  assert again == pytest.approx(log_probs, abs=1e-4)
  with pytest.raises(UserError, match="perceived by a model with other"):
    captioner(dataclasses.replace(seen[0], made_by="another model"))


def test_a_terminal_gets_a_table_and_a_pipe_gets_json(
  sgcap, workdir, capsys, monkeypatch
):
  scores = sgcap(flag := f"--config={workdir}/config.json")
  monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
  assert main.main([flag]) == 0
  lines = capsys.readouterr().out.splitlines()
  (row,) = (line.split() for line in lines if line.startswith("CIDEr"))
  validation = runs.read(workdir / "results/val/scores.json")
  assert row[1:] == [f"{x['CIDEr']:.3f}" for x in (validation, scores)]
  assert len(lines) < 20 and any(f"caption --workdir={workdir}" in x for x in lines)
