"""`train` on a finished run answers from its note, unless anything has changed."""

import os
import shutil
import subprocess
import sys

import own_photos
import pytest
import runs

from sgcap_jax import experiment

REMEMBERED = "nothing that it read has changed"
CONFIG = """
import pathlib, runpy

def get_config():
  config = runpy.run_path({shipped!r})["get_config"]()
  config.seed = int(pathlib.Path(__file__).with_name("seed").read_text())
  return config
"""


@pytest.fixture
def finished(own_root, own_workdir, tmp_path, sgcap, monkeypatch):
  """Returns the command of a finished run with its own data, config and cache."""
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
  root = shutil.copytree(own_root, tmp_path / "photos")
  shipped = os.path.abspath("configs/custom.py")
  (tmp_path / "mine.py").write_text(CONFIG.format(shipped=shipped))
  (tmp_path / "seed").write_text("0")
  command = [*own_photos.command(root, own_workdir)[1:], f"--config={tmp_path}/mine.py"]
  sgcap(*command)
  assert REMEMBERED not in sgcap.err
  return command


def test_it_prints_the_same_without_running_the_job(finished, sgcap, monkeypatch):
  first = sgcap.out
  monkeypatch.delattr(experiment, "train")
  sgcap(*finished)
  assert sgcap.out == first and REMEMBERED in sgcap.err


def test_it_does_not_import_jax(finished, lengthy):
  command = [sys.executable, "-X", "importtime", "-m", "sgcap_jax.main", *finished]
  first, second = (subprocess.run(command, capture_output=True) for _ in range(2))
  assert first.returncode == second.returncode == 0 and first.stdout == second.stdout
  assert b" jax\n" in first.stderr and b" jax\n" not in second.stderr


def overwrite_unseen(file, old, new):
  """Keeps the size and the time of modification, as `cp -p` can."""
  status = file.stat()
  file.write_bytes(file.read_bytes().replace(old, new, 1))
  os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
  ("change", "message"),
  [
    (lambda x: overwrite_unseen(x / "photos/captions.csv", b"red", b"tan"), "data"),
    (lambda x: shutil.copy(x / "photos/shot1.png", x / "photos/shot0.png"), "data"),
    (lambda x: (x / "photos/shot2.png").unlink(), "shot2.png"),
    (lambda x: (x / "seed").write_text("1"), "seed was 0 and is 1"),
    (lambda x: runs.write(x / "run/data.json", {}), "data.json"),
  ],
)
def test_a_change_is_noticed(finished, sgcap, tmp_path, change, message):
  change(tmp_path)
  assert message in sgcap(*finished, fails=True)


def test_lost_results_are_written_again(finished, sgcap, tmp_path):
  shutil.rmtree(tmp_path / "run" / "results")
  sgcap(*finished)
  assert (tmp_path / "run/results/test/scores.json").exists()


def test_a_link_that_leads_elsewhere_is_noticed(finished, sgcap, tmp_path):
  other = shutil.copytree(tmp_path / "photos", tmp_path / "other")
  overwrite_unseen(other / "captions.csv", b"red", b"tan")
  (link := tmp_path / "current").symlink_to(tmp_path / "photos")
  for _ in range(2):
    sgcap(*(command := [*finished, f"--config.data.root={link}"]))
  assert REMEMBERED in sgcap.err
  link.unlink()
  link.symlink_to(other)
  assert "other data" in sgcap(*command, fails=True)


@pytest.mark.parametrize("is_in_data_dir", [False, True])
def test_data_that_change_during_the_job_leave_no_note(
  finished, sgcap, tmp_path, monkeypatch, is_in_data_dir
):
  finished += [f"--config.data.dir={tmp_path}"] if is_in_data_dir else []
  shutil.rmtree(tmp_path / "cache" / "sgcap_jax" / "finished")
  train = experiment.train

  def then_edit(*args, **kwargs):
    run = train(*args, **kwargs)
    overwrite_unseen(tmp_path / "photos/captions.csv", b"red", b"tan")
    return run

  monkeypatch.setattr(experiment, "train", then_edit)
  sgcap(*finished)
  assert "other data" in sgcap(*finished, fails=True)


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"files": 3}', "edited"])
def test_a_damaged_note_is_ignored(finished, sgcap, tmp_path, damage):
  first = sgcap.out
  (note,) = (tmp_path / "cache" / "sgcap_jax" / "finished").iterdir()
  edited = note.read_bytes().replace(b"CIDEr", b"SPICE")
  note.write_bytes(edited if damage == "edited" else damage)
  sgcap(*finished)
  assert sgcap.out == first and REMEMBERED not in sgcap.err
