"""What a release stored still opens, and gives what that release gave.

Each archive was written by its release, from drawn scenes, and is never made again. It
holds `settings.py`, the `prepared` data, the `run`, and what is `expected` of them: the
output of `caption`, and the metrics after half an epoch more of self-critical training.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import runs

from sgcap_jax import UserError, main
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.parsing.trained import TrainedParser
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax.data._store.store import Store
from sgcap_jax.training._trainer import Trainer

ARCHIVES = sorted((Path(__file__).parent / "releases").glob("*.tar.xz"))
SPEED_ONLY = ("train.unroll", "train.profile")
WRITE = Store.write


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
  with tarfile.open(request.param) as archive:
    archive.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  monkeypatch.delattr(Store, "write")  # Nothing may need preparing again.
  return tmp_path


def lines(text):
  return [json.loads(line) for line in text.splitlines()]


def test_a_key_that_the_release_lacked_takes_its_behaviour(stored):
  """A new key fails this until `configs.from_stored` gives it the value it had."""
  was = configs.flatten(runs.read(stored / "run/config.json"))
  now = configs.flatten(Workdir(stored / "run").config().to_dict())
  added = {k: now[k] for k in now.keys() - was.keys() if not k.endswith(SPEED_ONLY)}
  tokenizer = "sgcap_jax.tokenizers:PtbTokenizer"
  for key in ("diversity", "voters", "voter_temperature", "guidance"):  # all unused
    del added[f"decode.{key}"]
  assert added == {
    "data.version": 1,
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
        assert item.pop("attributes", []) == []
        assert item == was


def test_it_evaluates_as_it_did(stored, sgcap):
  results = stored / "run/results/test"
  scores, captions = (runs.read(results / f"{x}.json") for x in ("scores", "captions"))
  (results / "captions.json").unlink()
  found = sgcap("evaluate", "--workdir=run", "--config.data.dir=prepared")
  assert runs.read(results / "captions.json") == captions
  for name in ("Bleu_4", "ROUGE_L", "CIDEr", "checkpoint"):
    assert found[name] == pytest.approx(scores[name])


def test_it_resumes_as_it_did(stored, sgcap):
  longer = runs.flags({"data.dir": "prepared", "train.self_critical.epochs": 1.5})
  sgcap("--config=settings.py", "--workdir=run", *longer)
  expected = lines((stored / "expected/resumed_metrics.jsonl").read_text())
  found = lines((stored / "run/metrics.jsonl").read_text())
  kept = {x.name for x in (stored / "run/checkpoints/self_critical").iterdir()}
  assert kept == {"16", "24"}  # It can still fall back to where it resumed.
  assert len(found) == len(expected)
  for row, was in zip(found, expected, strict=True):
    assert row["stage"] == was.pop("stage")
    assert {name: row[name] for name in was} == pytest.approx(was, rel=2e-3)


def test_its_own_settings_take_its_parser_and_data(stored, sgcap, monkeypatch):
  monkeypatch.delattr(Trainer, "run")
  summary = sgcap("prepare", "--config=run/config.json", "--config.data.dir=prepared")
  assert summary["train"]["images"] == 122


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


def test_its_edited_words_are_refused(stored, sgcap):
  lists = runs.read(file := stored / "run/vocabulary.json")
  runs.write(file, lists | {"words": sorted(lists["words"])})
  error = sgcap("evaluate", "--workdir=run", "--config.data.dir=prepared", fails=True)
  assert "vocabulary.json does not hold the words" in error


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
  assert sgcap("export", "--workdir=run", "--out=model")["bytes"] < size / 3
  shutil.rmtree("run")
  sgcap("caption", "--workdir=model", *(x["file"] for x in expected))
  assert [x["caption"] for x in lines(sgcap.out)] == [x["caption"] for x in expected]
  for name in ("config.json", "data.json", "parser/parser.json"):
    assert '"/' not in (stored / "model" / name).read_text()
