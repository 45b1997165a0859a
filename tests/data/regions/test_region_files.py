"""Bottom-up TSV, `cocobu` folders and M2's HDF5."""

import shutil

import h5py
import numpy as np
import pytest
import runs
import writers
from PIL import Image

from sgcap_jax import UserError

each_format = pytest.mark.parametrize("write", writers.REGIONS)
SKIP = {"data.skip_bad": True}


@pytest.fixture
def images(tmp_path):
  writers.coco(tmp_path, found := writers.invent(0, 4))
  return found


def check(root, files, images, **settings):
  found = writers.records(root, "regions", files, **settings)
  assert list(found) == [str(x.get("key", x["id"])) for x in images]
  for record, x in zip(found.values(), images, strict=True):
    np.testing.assert_array_equal(record["features"], np.float16(x["features"]))
    np.testing.assert_array_equal(record["whole"], np.float16(x["features"].mean(0)))
    fractions = np.divide(x["boxes"], [*x["size"].values()] * 2)
    np.testing.assert_array_equal(record["boxes"], np.float32(fractions))


@each_format
@pytest.mark.parametrize("seed", range(3))
def test_every_format_prepares_to_the_same_records(tmp_path, write, seed):
  images = writers.invent(seed, 6)
  writers.coco(tmp_path, images[1:])
  check(tmp_path, write(tmp_path / "my features", images), images[1:])


@pytest.mark.parametrize(
  "change",
  [
    lambda rows: ["\ufeff" + rows[0], "", *rows[1:], " "],
    lambda rows: ["image_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures", *rows],
    lambda rows: ["000" + row for row in rows] + rows[:1],
    lambda rows: [
      "{}\t{}\t{}\t{}\tb'{}'\tb'{}'\tb'AA'".format(*x.split()) for x in rows
    ],
    lambda rows: [
      "COCO_val2014_{0:0>12}\t{2}\t{1}\ta\tb\tc\td\t{3}\t{4}\t{5}".format(*row.split())
      for row in rows
    ],
    lambda rows: [*rows, "300104\t640\t480\t36\tAAA"],
  ],
)
def test_tsv_files_as_other_tools_write_them(tmp_path, images, change):
  shard = writers.tsv(tmp_path / "trainval", images) / "karpathy_train.tsv.0"
  shard.write_text("\n".join(change(shard.read_text().splitlines())), "utf-8")
  check(tmp_path, tmp_path, images)


@pytest.mark.parametrize("write", [writers.npz, writers.hdf5])
def test_sizes_come_from_annotations_or_photographs_or_are_refused(
  tmp_path, images, write
):
  files = write(tmp_path / "features", images)
  entries = [
    dict(cocoid=x["id"], imgid=4 - x["id"], filename=x["name"], split="train")
    | dict(sentences=[{"raw": "A dog."}])
    for x in images
  ]
  runs.write(tmp_path / "dataset_coco.json", {"images": entries})
  check(tmp_path, files, images)
  shutil.rmtree(tmp_path / "annotations")
  with pytest.raises(UserError, match="the size of image 1 is not known"):
    check(tmp_path, files, images)
  for x in images:
    Image.new("L", [*x["size"].values()]).save(tmp_path / x["name"])
  check(tmp_path, files, images)


def test_flickrs_features_may_go_by_imgid_or_by_stem(tmp_path):
  images = [x | {"key": f"{x['id']}000"} for x in writers.invent(0, 4)]
  entries = [
    dict(imgid=x["id"], filename=f"{x['key']}.jpg", split="train")
    | dict(sentences=[{"raw": "A dog."}])
    for x in images
  ]
  runs.write(tmp_path / "dataset_flickr30k.json", {"images": entries})
  for key in ("id", "key"):
    files = writers.tsv(tmp_path / key, [x | {"id": x[key]} for x in images])
    check(tmp_path, files, images)


def test_a_grid_without_boxes_is_flattened_and_noted(tmp_path, images):
  grid = np.arange(24.0).reshape(2, 2, 6)
  writers.npz(tmp_path, [x | {"features": grid} for x in images])
  shutil.rmtree(tmp_path / "cocobu_box")
  found = writers.prepared(tmp_path, "regions", tmp_path / "cocobu_att")
  assert found.stores["regions"][0]["features"].tolist() == grid.reshape(4, 6).tolist()
  assert found.stores["regions"][0]["boxes"].tolist() == [[0, 0, 1, 1]] * 4
  assert "without boxes" in found.notes[0]


@each_format
@pytest.mark.parametrize(
  ("change", "message"),
  [
    (lambda x: {"id": 9}, "no features in"),
    (lambda x: {"features": np.where(x["features"] > 0.5, np.nan, 0)}, "is NaN"),
    (lambda x: {"features": x["features"] * 1e6}, "beyond"),
    (lambda x: {"features": x["features"][:, :3]}, "3 wide, not 6"),
    (lambda x: {"boxes": np.multiply(x["boxes"], 9)}, "far outside"),
    (lambda x: {"boxes": np.divide(x["boxes"], 512)}, "fractions"),
    (lambda x: {"boxes": np.flip(x["boxes"], 1)}, r"not \[left, top"),
    (lambda x: dict(features=np.ones((2001, 2)), boxes=[[0, 0, 9, 9]] * 2001), "2,000"),
  ],
)
def test_a_bad_record_is_named_or_skipped_and_listed(
  tmp_path, images, write, change, message
):
  bad = [x | change(x) if x["id"] == 3 else x for x in images]
  files = write(tmp_path / "features", bad)
  with pytest.raises(UserError, match=rf"{message}.*data\.skip_bad") as error:
    check(tmp_path, files, images)
  assert str(files) in str(error.value)
  check(tmp_path, files, images[:2] + images[3:], **SKIP)
  found = writers.prepared(tmp_path, "regions", files, **SKIP)
  assert found.issues.skipped[-1]["image_id"] == "3"
  assert sorted(x.image_id for xs in found.splits.values() for x in xs) == [*"124"]


@pytest.mark.parametrize("cut", [3, 16, 18, 140])
def test_a_row_cut_short_is_named(tmp_path, images, cut):
  shard = writers.tsv(tmp_path / "features", images) / "karpathy_train.tsv.1"
  shard.write_bytes(shard.read_bytes()[:-cut])
  with pytest.raises(UserError, match=r"karpathy_train\.tsv\.1, line 2.*cut short"):
    check(tmp_path, shard.parent, images)


def test_two_detectors_files_are_not_mixed(tmp_path, images):
  (writers.tsv(tmp_path, writers.invent(1, 4)) / "karpathy_train.tsv.0").rename(
    tmp_path / "trainval_36.tsv"
  )
  with pytest.raises(UserError, match="give image 2 different regions"):
    check(tmp_path, writers.tsv(tmp_path, images), images)
  with pytest.raises(UserError, match="several sets of features"):
    check(tmp_path, writers.hdf5(tmp_path, images), images)


def test_missing_boxes_and_unwritten_features_are_not_made_up(tmp_path, images):
  (writers.npz(tmp_path / "a", images) / "cocobu_box" / "2.npy").unlink()
  with pytest.raises(UserError, match=r"has no 2\.npy"):
    check(tmp_path, tmp_path / "a", images)
  path = writers.hdf5(tmp_path / "b", images) / "coco_detections.hdf5"
  with h5py.File(path, "a") as file:
    file.create_dataset("2_features", file.pop("2_features").shape, "f4")
  with pytest.raises(UserError, match="image 2: its features were never written"):
    check(tmp_path, path, images)


def save(path, array):
  path.parent.mkdir(parents=True, exist_ok=True)
  np.save(path, array)


@pytest.mark.parametrize(
  ("shape", "rows"),
  [
    *(((6,), 1), ((1, 6), 1), ((6, 1, 1), 1), ((9, 6), 9), ((1, 9, 6), 9)),
    *(((2, 3, 6), 6), ((1, 2, 3, 6), 6)),
  ],
)
def test_npy_features_in_each_shape(tmp_path, images, shape, rows):
  values = np.arange(6.0 * rows)
  for x in images:
    save(tmp_path / "clip" / f"{x['id']}.npy", (values + x["id"]).reshape(shape))
  for i, record in writers.records(tmp_path, "regions", tmp_path).items():
    assert record["features"].tolist() == (values + int(i)).reshape(rows, 6).tolist()
    assert record["boxes"].tolist() == [[0, 0, 1, 1]] * rows


@pytest.mark.parametrize(
  "name", ["{id:06d}", "{name}", "COCO_val2014_{id:012d}", "{split}/{id}"]
)
def test_npy_features_go_by_id_or_by_photograph(tmp_path, images, name):
  for x in images:
    stem = name.format(**x, split=("train", "val")[x["id"] % 2])
    save(tmp_path / "clip" / f"{stem}.npy", np.full(3, x["id"]))
  found = writers.records(tmp_path, "regions", tmp_path / "clip")
  assert {i: x["whole"][0] for i, x in found.items()} == {
    "1": 1,
    "2": 2,
    "3": 3,
    "4": 4,
  }


@pytest.mark.parametrize("shape", [(64, 3, 3), (1, 64, 3, 3), (32, 32, 3)])
def test_npy_features_with_their_channels_first_are_refused(tmp_path, images, shape):
  for x in images:
    save(tmp_path / "clip" / f"{x['id']}.npy", np.ones(shape))
  with pytest.raises(UserError, match=r"1\.npy has the shape.*may be \[D, H, W\]"):
    writers.records(tmp_path, "regions", tmp_path / "clip")


def test_npy_folders_give_way_to_other_formats_but_not_to_each_other(tmp_path, images):
  for name in ("clip", "resnet"):
    save(tmp_path / name / "1.npy", np.ones(3))
  with pytest.raises(UserError, match="several sets of features: clip, resnet"):
    check(tmp_path, tmp_path, images)
  check(tmp_path, writers.npz(tmp_path, images), images)
