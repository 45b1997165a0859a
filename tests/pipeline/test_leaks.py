"""No score counts an image that the weights have learned from."""

import shutil

import numpy as np
import own_photos
import pytest
import runs
from own_photos import command
from PIL import Image

from sgcap_jax._pipeline.runs.workdir import Workdir


@pytest.mark.usefixtures("lengthy")
def test_images_that_were_trained_on_are_never_scored(sgcap, own_workdir, tmp_path):
  held_out = {
    row["image_id"]
    for split in ("val", "test")
    for row in runs.read(own_workdir / f"results/{split}/captions.json")
  }
  resplit = {"data.split_seed": 1, "data.test_fraction": 0.8}
  scores = sgcap("evaluate", f"--workdir={own_workdir}", *runs.flags(resplit))
  (file,) = own_workdir.glob("results/test-*/captions.json")
  assert {row["image_id"] for row in runs.read(file)} <= held_out
  assert "have been trained on them" in scores["notes"][-1]

  # Under other names and captions, only their pixels tell, two generations on.
  for number, path in enumerate(own_photos.write(other := tmp_path / "other")):
    Image.open(path).save(other / f"x{number}.bmp")
  rows = "".join(f"x{number}.bmp,a round thing\n" for number in range(12))
  (other / "captions.csv").write_text("file_name,caption\n" + rows)
  own_photos.write(between := tmp_path / "between", first=20)
  quick = own_photos.FINE_TUNING | {"train.max_steps": 1}
  sgcap(*command(between, tmp_path / "child", quick | {"train.init_from": own_workdir}))
  settings = quick | resplit | {"train.init_from": tmp_path / "child"}
  summary = sgcap("prepare", *command(other, tmp_path / "grandchild", settings))
  assert 0 < summary["val"]["images"] + summary["test"]["images"] <= 2


@pytest.mark.usefixtures("lengthy")
def test_a_child_that_has_seen_every_held_out_image_trains_unscored(
  sgcap, own_root, own_workdir, tmp_path
):
  held_out = [
    runs.read(own_workdir / f"results/{x}/captions.json") for x in ("val", "test")
  ]
  ids = {rows[0]["image_id"] for rows in held_out}
  names = [x.name for x in sorted(own_root.glob("*.png")) if x.stem not in ids]
  splits = ["val", "test", *["train"] * 8]
  table = tmp_path / "table.csv"
  rows = (f"{name},a disc,{split}\n" for name, split in zip(names, splits, strict=True))
  table.write_text("file_name,caption,split\n" + "".join(rows))
  settings = {
    "train.init_from": own_workdir,
    "data.captions": table,
    "train.max_steps": 1,
  }
  settings |= own_photos.FINE_TUNING
  scores = sgcap(*command(own_root, tmp_path / "child", settings))
  assert scores["images"] == 0 and "CIDEr" not in scores
  assert Workdir(tmp_path / "child").best().step == 1


@pytest.mark.parametrize("key", ["data.max_images=11", "regions.dtype=bfloat16", ""])
def test_other_features_of_a_runs_own_data_keep_its_splits(
  sgcap, own_root, own_workdir, tmp_path, key
):
  held_out = runs.read(own_workdir / "results/test/captions.json")
  root = shutil.copytree(own_root, tmp_path / "photos")
  Image.open(root / "shot0.png").copy().save(root / "shot0.png", compress_level=0)
  flags = [f"--config.{key}"] if key else []
  sgcap("evaluate", f"--workdir={own_workdir}", f"--config.data.root={root}", *flags)
  (file,) = own_workdir.glob("results/test-*/captions.json")
  assert [x["image_id"] for x in runs.read(file)] == [x["image_id"] for x in held_out]


@pytest.mark.usefixtures("lengthy")
def test_a_parents_images_stay_left_out_when_the_files_are_gone(
  sgcap, own_root, own_workdir, tmp_path
):
  captions = own_photos.write(root := tmp_path / "photos", first=20)
  rows = [f"{path.name},{text}," for path, text in captions.items()]
  rows = [
    x + split for x, split in zip(rows, ["val", "test", *["train"] * 10], strict=True)
  ]
  for number, path in enumerate(own_root.glob("*.png")):
    shutil.copy(path, root / f"x{number}.png")
    rows.append(f"x{number}.png,a round thing,test")
  (root / "captions.csv").write_text("\n".join(["file_name,caption,split", *rows]))
  settings = {"train.init_from": own_workdir, "train.max_steps": 1}
  child = tmp_path / "child"
  assert sgcap(*command(root, child, own_photos.FINE_TUNING | settings))["images"] == 3
  shutil.rmtree(root)
  assert sgcap("evaluate", f"--workdir={child}")["images"] == 3


def test_other_captions_of_a_runs_feature_files_keep_its_splits(
  sgcap, tmp_path, lengthy
):
  (features := tmp_path / "features").mkdir()
  for number in range(20):
    np.save(features / f"a{number}.npy", np.random.default_rng(number).random((2, 4)))
  rows = "".join(f"a{number}.jpg,a disc,a ball\n" for number in range(20))
  (tmp_path / "captions.csv").write_text("file_name,caption,other\n" + rows)
  settings = {"regions.source": "files", "regions.files": features}
  settings |= {"train.max_steps": 1, "data.max_images": 18, "decode.method": "greedy"}
  run = tmp_path / "run"
  assert sgcap(*command(tmp_path, run, own_photos.CHEAP | settings))["images"] == 2
  other = "--config.data.caption_column=other"
  assert sgcap("evaluate", f"--workdir={run}", other)["images"] == 2
  for number in range(20, 50):
    np.save(features / f"b{number}.npy", np.ones((2, 4)))
  assert sgcap("evaluate", f"--workdir={run}", other)["images"] == 2

  # Another data set is scored whole, past the run's limit, even under the same names.
  rows = "".join(f"b{number}.jpg,a ball\n" for number in range(20, 50))
  (tmp_path / "captions.csv").write_text("file_name,caption\n" + rows)
  assert sgcap("evaluate", f"--workdir={run}")["images"] == 30
  for number in range(20):
    np.save(features / f"a{number}.npy", np.full((2, 4), 2.0 + number))
  rows = "".join(f"a{number}.jpg,a ball\n" for number in range(20))
  (tmp_path / "captions.csv").write_text("file_name,caption\n" + rows)
  assert sgcap("evaluate", f"--workdir={run}")["images"] == 20


def test_copies_across_given_splits_get_a_note(sgcap, tmp_path):
  own_photos.write(tmp_path, count=3)
  shutil.copy(tmp_path / "shot0.png", tmp_path / "shot2.png")
  rows = "shot0.png,a,train\nshot1.png,b,val\nshot2.png,c,test\n"
  (tmp_path / "captions.csv").write_text("file_name,caption,split\n" + rows)
  (note,) = sgcap("prepare", *command(tmp_path, tmp_path / "run"))["notes"]
  assert "copies of training photographs" in note and "shot2.png" in note
