"""What the `train` command says, and how it goes on with a finished run."""

import shlex
import shutil
import sys

import own_photos
import pytest
import runs
from own_photos import CHEAP, command

from sgcap_jax import main


def test_the_log_says_what_stands_in_for_the_score(sgcap, own_root, own_workdir):
  sgcap(*command(own_root, own_workdir))
  assert "In its place the last checkpoint is kept" in sgcap.err


def test_its_own_settings_go_on_with_it(sgcap, own_workdir):
  before = runs.contents(own_workdir)
  scores = sgcap(f"--config={own_workdir}/config.json")
  assert scores == runs.read(own_workdir / "results/test/scores.json")
  assert runs.contents(own_workdir) == before


def test_the_advice_on_other_settings_works(sgcap, own_root, own_workdir):
  error = sgcap(*command(own_root, own_workdir, CHEAP | {"seed": 5}), fails=True)
  (flag,) = shlex.split(error.split("own settings, give ")[1].split(". To")[0])
  assert sgcap(flag, f"--workdir={own_workdir}")["images"] == 1


@pytest.mark.usefixtures("lengthy")
def test_cut_captions_are_counted_and_escape_codes_are_text(sgcap, tmp_path):
  own_photos.write(root := tmp_path / "photos", "a {} \x1b[2J disc lies on paper")
  settings = CHEAP | {"data.max_length": 3, "train.max_steps": 1}
  sgcap(*command(root, tmp_path / "run", settings))
  assert "10 of the 10 training captions are cut at data.max_length=3" in sgcap.err
  assert "\\u001b[2J disc" in sgcap.out and "\x1b" not in sgcap.out


def test_a_terminal_gets_a_table_and_a_pipe_gets_json(
  sgcap, own_workdir, capsys, monkeypatch
):
  scores = sgcap(flag := f"--config={own_workdir}/config.json")
  monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
  assert main.main([flag]) == 0
  lines = capsys.readouterr().out.splitlines()
  (row,) = (line.split() for line in lines if line.startswith("CIDEr"))
  validation = runs.read(own_workdir / "results/val/scores.json")
  assert row[1:] == [f"{x['CIDEr']:.3f}" for x in (validation, scores)]
  assert len(lines) < 20 and any(f"caption --workdir={own_workdir}" in x for x in lines)


def test_a_lost_checkpoint_is_named(sgcap, own_root, own_workdir):
  shutil.rmtree(lost := own_workdir / "checkpoints/cross_entropy/300")
  sgcap(*command(own_root, own_workdir))
  assert f"{lost}, which gave the earlier scores, is missing" in sgcap.err
  runs.edit(
    lost / "_CHECKPOINT_METADATA", lambda x: x["custom_metadata"].update(best_step=7)
  )
  assert "cross_entropy/7, is missing" in sgcap(
    *command(own_root, own_workdir), fails=True
  )


def test_a_cut_log_is_named(sgcap, own_root, own_workdir, tmp_path):
  log = own_workdir / "metrics.jsonl"
  log.write_bytes(log.read_bytes()[:-9])
  report = "report", f"--workdir={own_workdir}", f"--out={tmp_path}/page.html"
  for arguments in (report, command(own_root, own_workdir)):
    assert f"of {log} is not as a run wrote it" in sgcap(*arguments, fails=True)
