"""Stores and caches: when they change, are damaged, or meet the system's limits."""

import hashlib
import json
import subprocess
import sys

import jobs
import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils.epath import Path

from sgcap_jax import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.data._store.store import Store

DAMAGE = [b"", b"{}", b"[[]]", b"null", b'{"ids": [', b"\xff\0\xfe"]


@pytest.fixture(autouse=True)
def small_and_settled(monkeypatch):
  monkeypatch.setattr(builders.SgcapRegions, "SHARD_SIZE", 2)
  monkeypatch.setattr(digests, "_SETTLE_NS", -(10**9))


def prepare(folder, ids="123"):
  """A store in which each image holds its number, and the images that were computed."""
  made = []

  def records(some):
    for image_id in some:
      made.append(image_id)
      whole = np.full(4, 100 + int(image_id))
      yield dict(features=whole[None], boxes=np.zeros((1, 4)), whole=whole)

  fingerprint = Fingerprint({"width": 4}, {i: i for i in ids})
  store = Store(builders.SgcapRegions, Path(folder), fingerprint, "photos")
  if not store.is_complete():
    store.write(list(ids), records, one_input_each=True)
  found = {i: record["whole"][0] for i, record in store.read(ids).items()}
  assert found == {i: 100 + int(i) for i in ids}
  return store, "".join(made)


@pytest.mark.parametrize(
  "name", ["manifest.json", "dataset_info.json", "features.json", "done/*"]
)
def test_a_small_file_is_written_again_and_no_record_is(tmp_path, name):
  path = next(prepare(tmp_path)[0].path.glob(name))
  whole = path.read_bytes()
  for damage in DAMAGE:
    path.write_bytes(damage)
    assert prepare(tmp_path)[1] == ""
    assert path.read_bytes() == whole


def test_changes_names_each_differing_key_in_order():
  changes = digests.changes(
    {"c": 1, "b": "x", "same": 0}, {"a": 2, "b": "y", "same": 0}
  )
  assert list(changes.items()) == [
    ("a", "a was None and is 2"),
    ("b", "b was 'x' and is 'y'"),
    ("c", "c was 1 and is None"),
  ]


def test_the_log_says_why_a_store_is_made_again_without_hashes(tmp_path, caplog):
  old = {"index": "a" * 24, "regions.backbone": "b" * 24, "graphs.max_objects": 3}
  new = {"index": "c" * 24, "regions.backbone": "d" * 24, "graphs.max_objects": 4}
  caplog.set_level("INFO")
  for settings in (old, new | {"rules": 3, "detector.threshold": 0.5}):
    fingerprint = Fingerprint(settings | {"width": 4}, {})
    store = Store(builders.SgcapRegions, Path(tmp_path), fingerprint, "photos")
    record = dict(features=np.ones((1, 4)), boxes=np.zeros((1, 4)), whole=np.ones(4))
    store.write(["1"], lambda _, record=record: iter([record]))
  (line,) = (x for x in caplog.messages if "new store" in x)
  assert "graphs.max_objects was 3 and is 4" in line
  assert all(name in line for name in ("regions.backbone", "detector.threshold"))
  assert not any(x in line for x in ("aaa", "bbb", "None", "index", "rules"))


def test_an_edited_manifest_is_not_believed(tmp_path):
  path = prepare(tmp_path)[0].path / "manifest.json"
  path.write_text(json.dumps(json.loads(path.read_text()) | {"ids": list("321")}))
  assert prepare(tmp_path)[0].ids == list("123")


def test_a_cut_shard_with_a_damaged_marker_is_computed_again(tmp_path):
  store, _ = prepare(tmp_path)
  shard = store._shards()[1][0]
  shard.write_bytes(shard.read_bytes()[:100])
  (store.path / "done" / shard.name).write_bytes(b"")
  assert prepare(tmp_path)[1] == "3"


@pytest.mark.parametrize("damage", DAMAGE)
def test_another_stores_damaged_manifest_costs_only_its_records(tmp_path, damage):
  prepare(tmp_path, "12")
  (prepare(tmp_path, "34")[0].path / "manifest.json").write_bytes(damage)
  assert prepare(tmp_path, "1234")[1] == "34"


def test_another_stores_damaged_record_is_computed_again(tmp_path):
  shard = prepare(tmp_path, "12")[0]._shards()[0][0]
  second = np.full(4, 102, np.float16).tobytes()
  shard.write_bytes(shard.read_bytes().replace(second, bytes(8)))
  assert prepare(tmp_path, "123")[1] == "23"


@pytest.mark.parametrize("name", ["a [2024]", "*?", "{x}{}", "a\\1", "a@2,b%s"])
def test_any_path_holds_stores(tmp_path, name):
  assert [prepare(tmp_path / name, x)[1] for x in ("12", "12", "123")] == [
    "12",
    "",
    "3",
  ]


def test_tfds_opens_a_store_whose_description_was_damaged(tmp_path):
  (prepare(tmp_path)[0].path / "dataset_info.json").write_text("")
  builder = tfds.builder_from_directory(prepare(tmp_path)[0].path)
  assert builder.as_data_source("images")[2]["image_id"] == b"3"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_survey_is_made_again_once(tmp_path, damage):
  digests.remembered(Path(tmp_path), "key", lambda: {"a": 1})
  next(tmp_path.glob("*/*.json")).write_bytes(damage)
  assert digests.remembered(Path(tmp_path), "key", lambda: {"a": 1}) == {"a": 1}
  assert digests.remembered(Path(tmp_path), "key", pytest.fail) == {"a": 1}


def test_a_damaged_digest_cache_is_made_again(tmp_path):
  (file := Path(tmp_path, "photo")).write_bytes(b"pixels")
  expected = [hashlib.sha256(b"pixels").hexdigest()[:24]]
  digests.of_files([file], Path(tmp_path))
  whole = (cache := next(tmp_path.glob("*/*.json"))).read_bytes()
  entry = json.dumps({str(file): 7}).encode()
  for damage in (*DAMAGE, entry, whole.replace(expected[0].encode(), b"?")):
    cache.write_bytes(damage)
    assert digests.of_files([file], Path(tmp_path)) == expected
    assert cache.read_bytes() == whole


def test_a_read_only_folder_serves_its_stores(tmp_path, monkeypatch):
  def refuse(path):
    raise UserError(f"Cannot write {path}: Read-only file system.")

  file = prepare(tmp_path)[0].path / "features.json"
  expected = [hashlib.sha256(file.read_bytes()).hexdigest()[:24]]
  monkeypatch.setattr(storage, "replacing", refuse)  # Permissions do not bind root.
  assert prepare(tmp_path)[1] == ""
  assert digests.of_files([file], Path(tmp_path)) == expected
  assert digests.remembered(Path(tmp_path), "key", lambda: (1, 2)) == [1, 2]


def test_tfds_asks_no_bucket_about_a_store(tmp_path, monkeypatch):
  asked = []
  monkeypatch.setattr(tfds.core.utils.gcs_utils, "exists", asked.append)
  prepare(tmp_path)
  prepare(tmp_path)
  assert not tfds.is_dataset_on_gcs("sgcap_regions")
  assert not asked


# As on macOS, but with a lower limit. Two readers share it.
PROGRAM = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from sgcap_jax.data._store import builders

features = tfds.features.FeaturesDict({"image_id": tfds.features.Text()})
shards = [pathlib.Path(sys.argv[1], str(number)) for number in range(100)]
for shard in shards:
  writer = ArrayRecordWriter(str(shard), "group_size:1")
  writer.write(builders.serialize({"image_id": shard.name}, features))
  writer.close()
readers = [builders.RecordReader(shards, 1, features) for _ in range(2)]
print(*(one[row]["image_id"] for row in range(100) for one in readers))
"""


def test_more_shards_are_read_than_may_be_open(tmp_path):
  command = [sys.executable, "-c", PROGRAM, tmp_path]
  done = subprocess.run(command, cwd=jobs.ROOT, capture_output=True, text=True)
  assert done.stdout.split() == [str(row // 2) for row in range(200)], done.stderr
