"""A workdir whose files no longer belong to its weights is refused."""

import json

import own_photos
import pytest
import runs
from own_photos import command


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
def test_an_edited_file_is_refused_by_name(
  sgcap, own_root, own_workdir, name, change, message
):
  runs.edit(own_workdir / name, change)
  for arguments in (
    command(own_root, own_workdir),
    ["caption", f"--workdir={own_workdir}", own_root],
  ):
    error = sgcap(*arguments, fails=True)
    assert f"{own_workdir / name} " in error and message in error


def test_a_file_that_is_only_saved_otherwise_still_belongs(own_root, own_workdir):
  for name in ("vocabulary.json", "config.json"):
    text = json.dumps(runs.read(own_workdir / name), indent=4, sort_keys=True)
    (own_workdir / name).write_text(text, "utf-8-sig", newline="\r\n")
  assert own_photos.captions_by(own_workdir, [own_root / "shot0.png"]) == [
    "a red disc lies on paper"
  ]


def test_another_runs_checkpoint_is_refused(sgcap, own_workdir):
  notes = own_workdir / "checkpoints/cross_entropy/300/_CHECKPOINT_METADATA"
  runs.edit(notes, lambda x: x["custom_metadata"].update(owner="another"))
  error = sgcap("evaluate", f"--workdir={own_workdir}", fails=True)
  assert "cross_entropy/300 was trained with other words" in error
