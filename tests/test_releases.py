"""What a release stored still opens, and gives what that release gave.

Each archive was written by its release, from drawn scenes, and is never made again. It
holds `settings.py`, the `prepared` data, the `run`, and what is `expected` of them: the
output of `caption`, and the metrics after half an epoch more of self-critical training.
"""

import json
import tarfile
from pathlib import Path

import pytest
import runs

from sgcap_jax import main
from sgcap_jax._data.store import Store
from sgcap_jax._pipeline.workdir import FORMAT_VERSION
from sgcap_jax._training.loop import Trainer

ARCHIVES = sorted((Path(__file__).parent / "releases").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
  with tarfile.open(request.param) as archive:
    archive.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  monkeypatch.delattr(Store, "write")  # Nothing may need preparing again.
  return tmp_path


def lines(text):
  return [json.loads(line) for line in text.splitlines()]


def test_every_format_version_has_an_archive():
  versions = range(1, FORMAT_VERSION + 1)
  assert [x.name for x in ARCHIVES] == [f"version{n}.tar.xz" for n in versions]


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


def test_a_new_run_takes_its_parser_and_data(stored, sgcap, monkeypatch):
  monkeypatch.delattr(Trainer, "run")
  summary = sgcap("prepare", "--config=settings.py", "--config.data.dir=prepared")
  assert summary["train"]["images"] == 122
