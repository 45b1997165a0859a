"""The file for COCO's test server."""

import json
import zipfile

import little_coco
import pytest
import runs

from sgcap_jax import inference


def test_submit_writes_what_the_server_takes(sgcap, coco_run):
  found = sgcap("submit", f"--workdir={coco_run}")
  assert "expects 40,775 images of test2014" in found["warnings"][1]
  with zipfile.ZipFile(found["file"]) as archive:
    parts = {name: json.loads(archive.read(name)) for name in archive.namelist()}
  names = {x: f"captions_{x}_sgcap_results.json" for x in ("val2014", "test2014")}
  assert set(parts) == set(names.values())
  for part, name in names.items():
    assert [x["image_id"] for x in parts[name]] == list(little_coco.PARTS[part])
    assert all(set(x) == {"image_id", "caption"} and x["caption"] for x in parts[name])
  evaluated = runs.read(coco_run / "results/test/captions.json")
  assert [
    x for x in parts[names["val2014"]] if x["image_id"] in little_coco.TEST
  ] == evaluated


@pytest.mark.parametrize(
  ("change", "flag", "message"),
  [
    ({"id": 58}, "", "images[1] repeats image 58"),
    ({"id": "x57"}, "", "only integer ids, and test2014 has 'x57'"),
    ({"id": 57.5}, "", "should be an integer"),
    ({"id": 40}, "", "Images 40 are in both"),
    ({"file_name": "gone.jpg"}, "", "gone.jpg is not under"),
    ({}, "--config.graphs.missing=skip", "every image of val2014, and 6 were skipped"),
    (None, "", "has no annotations/image_info_test2014.json"),
  ],
)
def test_submit_refuses(sgcap, coco_run, tmp_path, change, flag, message):
  copy = little_coco.write(tmp_path / "coco")
  listed = runs.read(file := copy / "annotations/image_info_test2014.json")
  file.unlink()
  if change is not None:
    listed["images"][0] |= change
    runs.write(file, listed)
  flags = [f"--config.data.root={copy}", f"--out={tmp_path}/results.zip", *flag.split()]
  assert message in sgcap("submit", f"--workdir={coco_run}", *flags, fails=True)
  assert not (tmp_path / "results.zip").exists()


@pytest.mark.usefixtures("lengthy")
def test_the_servers_images_get_graphs_from_the_training_captions(sgcap, tmp_path):
  root, workdir = little_coco.write(tmp_path / "coco"), tmp_path / "run"
  settings = {"data.source": "coco", "data.root": root, "graphs.source": "captions"}
  settings |= {"regions.source": "none", "decode.method": "greedy", "model.dropout": 0}
  settings |= {"train.cross_entropy.epochs": 16, "train.self_critical.epochs": 0}
  settings["train.cross_entropy.task.label_smoothing"] = 0.1
  settings["train.optimizer.b2"] = 0.999
  sgcap(*runs.command(workdir, settings | {"train.cross_entropy.validate_every": 16}))
  with zipfile.ZipFile(sgcap("submit", f"--workdir={workdir}")["file"]) as archive:
    rows = json.loads(archive.read("captions_test2014_sgcap_results.json"))
  described = inference.load(workdir)(sorted((root / "test2014").iterdir()))
  assert [row["caption"] for row in rows] == [x.caption for x in described]
  assert len({row["caption"] for row in rows}) > 1  # The model reads only the graphs.
