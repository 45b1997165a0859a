"""What a release stored still opens, and gives what that release gave.

Each archive was written by its release, from drawn scenes, and is never made again. It
holds `settings.py`, the `prepared` data, the `run`, and what is `expected` of them: the
output of `caption`, and the metrics after half an epoch more of self-critical training.
Version 1's run has a parser. Version 2's has graphs from its captions, and beside it
lie its export, `model`, and a `parser_run`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import runs

from sgcap_jax import UserError, main
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax.data._captions import captions
from sgcap_jax.data._store.store import Store
from sgcap_jax.training._trainer import Trainer

ARCHIVES = sorted((Path(__file__).parents[1] / "releases").glob("*.tar.xz"))
HARMLESS = ("train.unroll", "train.profile", "train.accept_edited_code")
WRITE = Store.write
first_release = pytest.mark.parametrize(
  "stored", ARCHIVES[:1], ids=["1"], indirect=True
)
second_release = pytest.mark.parametrize(
  "stored", ARCHIVES[1:2], ids=["2"], indirect=True
)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
  shutil.unpack_archive(request.param, tmp_path)  # Python 3.11.2 takes no `filter`.
  monkeypatch.chdir(tmp_path)
  monkeypatch.delattr(Store, "write")  # Nothing may need preparing again.
  return tmp_path


def lines(text):
  return [json.loads(line) for line in text.splitlines()]


def test_a_key_that_the_release_lacked_takes_its_behaviour(stored):
  """A new key fails this until `configs.from_stored` gives it the value it had."""
  was = configs.flatten(runs.read(stored / "run/config.json"))
  now = configs.flatten(Workdir(stored / "run").config().to_dict())
  added = {k: now[k] for k in now.keys() - was.keys() if not k.endswith(HARMLESS)}
  for key in [x for x in added if x.endswith(("warmup_steps", "decode.min_length"))]:
    assert added.pop(key) == 0
  assert added.pop("graphs.maker.target") == added.pop("parser.detector.weights") == ""
  assert added.pop("train.graph_only") == 0 and added.pop("regions.dtype") == "float32"
  assert added.pop("data.max_train_images") is added.pop("data.max_val_images") is None
  assert added.pop("data.file_column") is added.pop("data.caption_column") is None
  assert added.pop("parser.train.relations.task.as_annotated") is False
  del added["detector.quick"], added["parser.detector.image_size"]  # Both are unused.
  if "data.version" in was:
    assert added == {"data.deep_pixels": "extremes", "data.reduce_jpegs": True}
    return
  tokenizer = "sgcap_jax.tokenizers:PtbTokenizer"
  for key in ("diversity", "voters", "voter_temperature", "guidance"):  # all unused
    del added[f"decode.{key}"]
  assert added == {
    "data.deep_pixels": "full",
    "data.reduce_jpegs": False,
    "data.tokenizer.target": tokenizer,
    "graphs.attributes": False,
    "train.focus": 0,
    "parser.data.fold": 0,
    "parser.data.shuffle_photos": False,
    "parser.regions.cache": False,
    "parser.train.proposals.task.border_anchors": False,
    "regions.network.target": "sgcap_jax.vision:Backbone.load",
  }


def test_it_captions_as_it_did(stored, capsys):
  expected = lines((stored / "expected/captions.jsonl").read_text())
  assert main.main(["caption", "--workdir=run", *(x["file"] for x in expected)]) == 0
  found = lines(capsys.readouterr().out)
  assert [x["caption"] for x in found] == [x["caption"] for x in expected]
  for ours, theirs in zip(found, expected, strict=True):
    for kind in ("objects", "triples"):
      for item, was in zip(ours[kind], theirs[kind], strict=True):
        assert item.pop("score") == pytest.approx(was.pop("score"), abs=2e-4)
        assert item.pop("box", 0) == pytest.approx(was.pop("box", 0), abs=0.11)
        assert item.pop("attributes", []) == was.pop("attributes", [])
        assert item == was


def test_it_evaluates_as_it_did(stored, sgcap):
  results = stored / "run/results/test"
  scores, written = (runs.read(results / f"{x}.json") for x in ("scores", "captions"))
  (results / "captions.json").unlink()
  found = sgcap("evaluate", "--workdir=run", "--config.data.dir=prepared")
  assert runs.read(results / "captions.json") == written
  for name in ("Bleu_4", "ROUGE_L", "CIDEr", "checkpoint"):
    assert found[name] == pytest.approx(scores[name])


@pytest.mark.usefixtures("lengthy")
def test_it_resumes_as_it_did(stored, sgcap):
  before = {x.name for x in (stored / "run/checkpoints/self_critical").iterdir()}
  longer = runs.flags({"data.dir": "prepared", "train.self_critical.epochs": 1.5})
  sgcap("--config=settings.py", "--workdir=run", *longer)
  expected = lines((stored / "expected/resumed_metrics.jsonl").read_text())
  kept = {x.name for x in (stored / "run/checkpoints/self_critical").iterdir()}
  assert kept == before | {str(expected[-1]["step"])}  # It can still fall back.
  assert_logged(stored / "run", expected)


def assert_logged(run, expected):
  for row, was in zip(
    lines((run / "metrics.jsonl").read_text()), expected, strict=True
  ):
    assert row["stage"] == was.pop("stage")
    assert {name: row[name] for name in was} == pytest.approx(was, rel=2e-3, abs=1e-6)


@second_release
@pytest.mark.usefixtures("lengthy")
def test_its_parsers_run_scores_and_resumes_as_it_did(stored, sgcap):
  scores = runs.read(stored / "parser_run/results/test/scores.json")
  place = "--workdir=parser_run", "--config.data.dir=prepared"
  recall = sgcap("evaluate", *place)["PredCls/R@20"]
  assert recall == pytest.approx(scores["PredCls/R@20"])
  sgcap("--config=parser_settings.py", *place, "--config.train.relations.epochs=5")
  expected = (stored / "expected/resumed_parser_metrics.jsonl").read_text()
  assert_logged(stored / "parser_run", lines(expected))


@second_release
def test_the_export_that_it_wrote_captions_as_it_did(stored, sgcap):
  expected = lines((stored / "expected/captions.jsonl").read_text())
  shutil.rmtree("run")
  sgcap("caption", "--workdir=model", *(x["file"] for x in expected))
  for now, was in zip(lines(sgcap.out), expected, strict=True):
    assert now["caption"] == was["caption"]
    assert [x["label"] for x in now["objects"]] == [x["label"] for x in was["objects"]]


@second_release  # The first release drew these scenes' splits by another rule.
def test_without_its_stored_captions_it_takes_the_same_records(
  stored, sgcap, monkeypatch
):
  monkeypatch.setattr(Store, "write", WRITE, raising=False)
  shutil.rmtree(stored / "prepared/sgcap_captions")
  scores = runs.read(stored / "run/results/test/scores.json")
  now = sgcap("evaluate", "--workdir=run", "--config.data.dir=prepared")
  assert "changes" not in now
  assert now["CIDEr"] == pytest.approx(scores["CIDEr"])


@pytest.fixture
def other_rules(monkeypatch):
  """Today's reader puts the first test image among the training images."""
  read = captions.read

  def reading(*args, **kwargs):
    records = read(*args, **kwargs)
    next(x for x in records.values() if x["split"] == "test")["split"] = "train"
    return records

  monkeypatch.setattr(captions, "read", reading)
  monkeypatch.setattr(Store, "write", WRITE, raising=False)


def test_other_rules_leave_it_its_own_splits(stored, sgcap, other_rules):
  own = len(runs.read(stored / "run/results/test/captions.json"))
  prepare = "prepare", "--config=settings.py", "--config.data.dir=prepared"
  assert sgcap(*prepare, "--workdir=run")["test"]["images"] == own
  if (stored / "model").exists():  # The other would train a new parser.
    assert sgcap(*prepare)["test"]["images"] == own - 1


@pytest.mark.usefixtures("lengthy")
def test_other_records_are_named_and_scored_apart(stored, sgcap, other_rules):
  shutil.rmtree(stored / "prepared/sgcap_captions")
  before = (file := stored / "run/results/test/scores.json").read_bytes()
  place = "--workdir=run", "--config.data.dir=prepared"
  error = sgcap("--config=settings.py", *place, fails=True)
  assert re.search("today's rules give other .*test images.*train.init_from", error)
  assert "test images" in sgcap("evaluate", *place)["changes"][0]
  assert file.read_bytes() == before


@pytest.mark.parametrize("pattern", ["images/000001.png", "annotations/captions*"])
def test_a_changed_file_is_still_refused(stored, sgcap, monkeypatch, pattern):
  monkeypatch.setattr(Store, "write", WRITE, raising=False)
  file = next(stored.glob(f"prepared/sgcap_scenes/*/{pattern}"))
  file.write_bytes(file.read_bytes() + b" ")
  place = "--workdir=run", "--config.data.dir=prepared"
  assert f"changed: {file.name}" in sgcap("--config=settings.py", *place, fails=True)


@first_release
def test_its_own_settings_take_its_parser_and_data(stored, sgcap, monkeypatch):
  monkeypatch.setattr(Trainer, "run", None)
  place = "--workdir=run", "--config.data.dir=prepared"
  summary = sgcap("prepare", "--config=run/config.json", *place)
  assert summary["train"]["images"] == 122


@first_release
@pytest.mark.parametrize("has_captions_store", [True, False])
def test_what_it_trained_on_is_worked_out(
  stored, sgcap, monkeypatch, has_captions_store
):
  monkeypatch.setattr(Store, "write", WRITE, raising=False)
  if not has_captions_store:
    shutil.rmtree(stored / "prepared/sgcap_captions")
  held_out = sum(len(runs.read(x)) for x in stored.glob("run/results/*/captions.json"))
  settings = {"data.dir": "prepared", "train.init_from": "run"}
  settings |= {"data.val_fraction": 0.5, "data.test_fraction": 0.49}
  summary = sgcap("prepare", "--config=settings.py", *runs.flags(settings))
  assert summary["val"]["images"] + summary["test"]["images"] == held_out


@first_release
def test_its_edited_words_are_refused(stored, sgcap):
  lists = runs.read(file := stored / "run/vocabulary.json")
  runs.write(file, lists | {"words": sorted(lists["words"])})
  error = sgcap("evaluate", "--workdir=run", "--config.data.dir=prepared", fails=True)
  assert "vocabulary.json does not hold the words" in error


@first_release
@pytest.mark.parametrize(
  ("change", "message"),
  [
    (lambda x: x["predicates"].reverse(), "parser.json is not what the weights"),
    (lambda x: x["config"]["model"].update(rounds=2), "model.rounds was 1 and is 2"),
    (lambda x: x["config"]["model"].update(target="os:makedirs"), "was not run"),
    (dict.clear, "parser.json is not as a run wrote it"),
  ],
)
def test_its_parser_is_sealed_when_a_new_run_takes_it(stored, change, message):
  old, folder = TrainedParser.find(stored / "run/parser"), stored / "new/parser"
  old.save(folder)
  assert TrainedParser.find(folder).digest == old.digest
  change(fields := runs.read(folder / "parser.json"))
  runs.write(folder / "parser.json", fields)
  with pytest.raises(UserError, match=message):
    TrainedParser.find(folder)


def test_its_export_captions_as_it_did_and_holds_no_path(stored, sgcap):
  expected = lines((stored / "expected/captions.jsonl").read_text())
  size = sum(x.stat().st_size for x in (stored / "run").rglob("*") if x.is_file())
  assert sgcap("export", "--workdir=run", "--out=again")["bytes"] < size / 3
  shutil.rmtree("run")
  sgcap("caption", "--workdir=again", *(x["file"] for x in expected))
  assert [x["caption"] for x in lines(sgcap.out)] == [x["caption"] for x in expected]
  for file in (stored / "again").rglob("*.json"):
    assert '"/' not in file.read_text()
