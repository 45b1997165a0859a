"""COCO as TFDS keeps it. TFDS encodes the examples, and others' writers frame them."""

import hashlib
import io
import json
import os
import sys

import layouts
import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils.epath import Path
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from sgcap_jax import UserError, data
from sgcap_jax.data._datasets import download, tfds_coco
from sgcap_jax.data._graphs import annotations
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._io import shards
from sgcap_jax.data._records import AnnotatedImage
from sgcap_jax.data._store import digests

IDS = {"train": [[9, 25], [30]], "restval": [[42]], "val": [[73]], "test": [[74, 133]]}
VERSION = "coco_captions/2014/1.1.0"
FIRST_SHARD = "coco_captions-train.{}-00000-of-00002"
FEATURES = tfds.features.FeaturesDict(
  {
    "image": tfds.features.Image(encoding_format="jpeg"),
    "image/filename": tfds.features.Text(),
    "image/id": np.int64,
    "objects": tfds.features.Sequence({"id": np.int64, "is_crowd": np.bool_}),
    "captions": tfds.features.Sequence({"text": np.str_, "id": np.int64}),
  }
)


def jpeg(coco_id):
  pixels = np.random.default_rng(coco_id).integers(256, size=(12, 20, 3), dtype="u1")
  Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
  return file.getvalue()


def entry(coco_id, split):
  """An image as `dataset_coco.json` has it."""
  folder = "train2014" if split == "train" else "val2014"
  return {
    "cocoid": coco_id,
    "split": split,
    "filepath": folder,
    "filename": f"COCO_{folder}_{coco_id:012d}.jpg",
    "sentences": [{"raw": f"A café, number {coco_id}."}, {"raw": "A dog\n"}],
  }


def serialized(image):
  return FEATURES.serialize_example(
    {
      "image": io.BytesIO(jpeg(image["cocoid"])),
      "image/filename": image["filename"],
      "image/id": image["cocoid"],
      "objects": [{"id": 1, "is_crowd": False}],
      "captions": [{"text": x["raw"], "id": 1} for x in image["sentences"]],
    }
  )


def write_shard(path, ids, split="train"):
  records = [serialized(entry(i, split)) for i in ids]
  if "array_record" in path.name:
    adapter = tfds.core.file_adapters.ArrayRecordFileAdapter
    adapter.write_examples(path, enumerate(records))
    return
  writer = RecordWriter(str(path))
  for record in records:
    writer.write(record)
  writer.close()


def write(folder, file_format, ids=IDS, **info):
  folder.mkdir(parents=True)
  for split, parts in ids.items():
    for number, part in enumerate(parts):
      name = f"coco_captions-{split}.{file_format}-{number:05d}-of-{len(parts):05d}"
      write_shard(folder / name, part, split)
  splits = [{"name": x, "shardLengths": [str(len(y)) for y in ids[x]]} for x in ids]
  info = {"name": "coco_captions", "fileFormat": file_format, "splits": splits} | info
  (folder / "dataset_info.json").write_text(json.dumps(info))
  (folder / "objects-label.labels.txt").write_text("person\ntraffic light\n")
  return folder


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
  monkeypatch.setattr(digests, "_SETTLE_NS", -(10**9))


@pytest.fixture(params=shards.FORMATS)
def file_format(request):
  return request.param


@pytest.fixture
def folder(tmp_path, file_format):
  return write(tmp_path / "tfds" / VERSION, file_format)


def records(root, **settings):
  images = layouts.importer(root, **settings).images
  return {i: image | {"size": list(image["size"])} for i, image in images.items()}


@pytest.mark.parametrize("source", ["coco", "custom"])
def test_each_folder_gives_the_records_of_karpathys_file(tmp_path, folder, source):
  images = [entry(i, split) for split in IDS for part in IDS[split] for i in part]
  plain = layouts.write(tmp_path / "plain", {"dataset_coco.json": {"images": images}})
  expected = records(plain, source=source)
  assert [x["split"] for x in expected.values()] == ["train"] * 4 + ["val"] + [
    "test"
  ] * 2
  for root in (folder, *folder.parents[:3]):
    assert records(root, source=source, dir=str(tmp_path / "prepared")) == expected
  assert "tensorflow" not in sys.modules


def test_photographs_have_the_pixels_and_hashes_of_their_files(tmp_path, folder):
  examples = data.read_captions(tmp_path / "tfds")
  assert len(examples) == 7
  for example in examples:
    content, path = jpeg(int(example.image_id)), Path(example.path)
    np.testing.assert_array_equal(photos.load(path), Image.open(io.BytesIO(content)))
    assert digests.of_files([path], None) == [hashlib.sha256(content).hexdigest()[:24]]


def test_a_parser_finds_cocos_photographs_in_the_shards(tmp_path, folder):
  image = AnnotatedImage("1", "1", None, coco_id="73")
  located = annotations.locate_photos([image], Path(tmp_path), Path(tmp_path / "tfds"))
  expected = Image.open(io.BytesIO(jpeg(73)))
  np.testing.assert_array_equal(photos.load(located["1"]), expected)


def test_a_shard_is_read_through_again_only_if_it_was_written(
  folder, file_format, monkeypatch
):
  read, examples = [], shards.Shard.examples
  monkeypatch.setattr(
    shards.Shard, "examples", lambda x: read.append(x.path.name) or examples(x)
  )
  for _ in range(2):
    paths, problems = photo_files.search(Path(folder), records(folder))
  assert (len(read), len(paths), problems) == (5, 7, {})
  write_shard(changed := folder / FIRST_SHARD.format(file_format), [10, 25])
  assert next(iter(records(folder))) == "10"
  assert read[5:] == [changed.name]
  with pytest.raises(UserError, match="has changed since it was indexed"):
    photos.load(paths["9"])


def test_no_shard_stays_open(folder):
  paths = tfds_coco.photos(Path(folder))
  before = len(os.listdir("/dev/fd"))
  assert [photos.load(path).size for path in paths] == [(20, 12)] * 7
  assert len(os.listdir("/dev/fd")) <= before


def flipped(content):
  at = len(content.rstrip(b"\0")) // 2 if len(content) < 2**16 else 500
  return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
  "damage", [lambda x: x[:1000], lambda x: x[:5], lambda x: b"", flipped]
)
def test_a_damaged_shard_is_named(folder, file_format, damage):
  shard = folder / FIRST_SHARD.format(file_format)
  shard.write_bytes(damage(shard.read_bytes()))
  with pytest.raises(UserError, match=f"{shard.name} is cut short or damaged"):
    records(folder, skip_bad=True)


def test_a_short_or_missing_shard_is_named(folder, file_format):
  write_shard(shard := folder / FIRST_SHARD.format(file_format), [9])
  with pytest.raises(UserError, match=f"{shard.name} .* has 1 records, .* says 2"):
    records(folder)
  shard.unlink()
  with pytest.raises(UserError, match=f"lacks shards .*: {shard.name}"):
    records(folder)


def test_the_newest_finished_version_is_read(tmp_path):
  config = tmp_path / "tfds/coco_captions/2014"
  for coco_id, name in enumerate(["1.9.0", "1.10.0", "incomplete.A1B2C3_2.0.0"]):
    write(config / name, "tfrecord", {"train": [[coco_id]]})
  assert [x.image_id for x in data.read_captions(tmp_path / "tfds")] == ["1"]


def test_a_converted_copy_is_read_and_another_format_is_refused(tmp_path):
  formats = {"fileFormat": "tfrecord", "alternativeFileFormats": ["array_record"]}
  assert len(data.read_captions(write(tmp_path / "a", "array_record", **formats))) == 7
  with pytest.raises(UserError, match="in the format parquet"):
    data.read_captions(write(tmp_path / "b", "parquet"))


def test_nothing_is_downloaded_beside_it(tmp_path, monkeypatch):
  root = Path(write(tmp_path / VERSION, "tfrecord"))
  monkeypatch.delattr(download, "_parts")
  assert download.coco(Path(tmp_path), root) == root
