"""The stores: keyed by contents, resumable, and joined by image id."""

import os
import shutil
import sys

import numpy as np
import pytest
import runs
import tensorflow_datasets as tfds

from sgcap_jax import UserError
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.config.sections import CaptionerSettings, Sources
from sgcap_jax._pipeline.prepare.prepare import prepare
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._images import copies, photos
from sgcap_jax.data._store import builders, digests
from sgcap_jax.vision import _backbones

CAPTIONS = "annotations/captions_train2014.json"
READ = photos.Decoding.read


@pytest.fixture
def root(tmp_path):
  return scenes.write(tmp_path, 20, 0)


@pytest.fixture
def settings(root, tmp_path):
  return {"data.source": "coco", "data.root": root, "data.dir": tmp_path / "data"}


@pytest.fixture
def photos_read(monkeypatch):
  names = []

  def noting(self, path, shrink):
    names.append(path.name)
    return READ(self, path, shrink)

  monkeypatch.setattr(photos.Decoding, "read", noting)
  monkeypatch.setattr(copies, "find", lambda *_: [])
  monkeypatch.setattr(builders.SgcapRegions, "SHARD_SIZE", 8)
  return names


@pytest.fixture
def stores(sgcap, settings):
  def run(changes=(), fails=False):
    flags = runs.flags(runs.TINY | settings | dict(changes))
    result = sgcap("prepare", "--config=configs/demo.py", *flags, fails=fails)
    return result if fails else result["stores"]

  return run


def assert_batches_hold_each_images_own_data(settings, root):
  config, tiny = runs.tiny_config(settings), _backbones.load("tiny")
  prepared = prepare(Sources.of(config))
  lexicon = Lexicon.fit(prepared.splits, Sources.of(config))
  data = Assembly(prepared, lexicon, CaptionerSettings.read(config)).batches("train")
  batch = data.load(np.arange(len(data)))
  for row, example in enumerate(data.examples):
    scene = scenes.invent(0, int(example.image_id))
    pixels = photos.load(root / "images" / f"{int(example.image_id):06d}.png")
    grid = tiny(photos.squash(pixels, 32, 32)[None]).last.reshape(4, -1)
    np.testing.assert_allclose(batch.regions.features[row], grid, atol=4e-3)
    np.testing.assert_allclose(batch.regions.whole[row], grid.mean(0), atol=4e-3)
    assert batch.regions.boxes[row, 1].tolist() == [0.5, 0, 1, 0.5]
    found = [lexicon.words.decode(caption) for caption in batch.captions[row]]
    assert found == [caption.lower().rstrip(".") for caption in scene.captions]
    labels = [lexicon.labels.tokens[i] for i in batch.graph.labels[row]]
    triples = zip(batch.graph.pairs[row], batch.graph.predicates[row], strict=True)
    assert {
      (labels[s], lexicon.labels.tokens[p], labels[o]) for (s, o), p in triples
    } == {(scene.labels[s], p, scene.labels[o]) for s, p, o in scene.relations}


def test_stores_join_by_id_and_not_by_position(settings, root):
  for name in ("scene_graphs.json", "image_data.json"):
    runs.write(root / name, runs.read(root / name)[::-1])
  assert_batches_hold_each_images_own_data(settings, root)


def test_tfds_opens_a_store_without_tensorflow(stores):
  source = tfds.builder_from_directory(stores()["regions"]).as_data_source("images")
  assert (len(source), source[2]["image_id"]) == (20, b"3")
  assert source[2]["features"].shape == (4, 32)
  assert "tensorflow" not in sys.modules


def test_only_the_store_of_an_edited_file_is_made_again(
  sgcap, stores, root, photos_read
):
  first = stores()
  assert stores() == first
  (root / CAPTIONS).write_text((root / CAPTIONS).read_text().replace("red", "tan"))
  second = stores()
  assert "changed: captions_train2014.json" in sgcap.err
  assert [name for name in first if first[name] != second[name]] == ["captions"]
  assert len(photos_read) == 20


def test_a_swapped_photograph_alone_is_read_again(
  sgcap, stores, settings, root, photos_read
):
  stores()
  shutil.copyfile(root / "images/000001.png", root / "images/000012.png")
  stores()
  assert "changed: 000012.png (image 12)" in sgcap.err
  assert photos_read[20:] == ["000012.png"]
  assert_batches_hold_each_images_own_data(settings, root)


def test_other_settings_reuse_no_features(sgcap, stores, photos_read):
  assert stores()["regions"] != stores({"regions.image_size": 48})["regions"]
  assert "regions.image_size was 32 and is 48" in sgcap.err
  assert len(photos_read) == 40


def test_an_edit_that_keeps_size_and_date_is_seen(tmp_path, monkeypatch):
  monkeypatch.setattr(digests, "_SETTLE_NS", -(10**9))
  file = runs.write(tmp_path / "file", "old")
  old, status = digests.of_files([file], tmp_path), file.stat()
  while file.stat().st_ctime_ns == status.st_ctime_ns:  # until the clock's next tick
    runs.write(file, "new")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
  assert digests.of_files([file], tmp_path) != old


def test_an_interrupted_store_goes_on_from_its_last_shard(
  sgcap, stores, settings, root, photos_read, monkeypatch
):
  def failing(self, path, shrink):
    if path.name == "000019.png":
      raise UserError("unplugged")
    return READ(self, path, shrink)

  with monkeypatch.context() as patch:
    patch.setattr(photos.Decoding, "read", failing)
    assert "unplugged" in stores(fails=True)
  stores()
  assert "going on after 16 of 20" in sgcap.err
  # A set, since a thread that was reading ahead may outlive the failure.
  assert set(photos_read) == {f"0000{i}.png" for i in range(17, 21)}
  assert_batches_hold_each_images_own_data(settings, root)


def test_a_shard_cut_short_is_written_again(stores, settings, root, photos_read):
  os.truncate(
    f"{stores()['regions']}/sgcap_regions-images.array_record-00001-of-00003", 9
  )
  stores()
  assert len(photos_read) == 28
  assert_batches_hold_each_images_own_data(settings, root)


def test_a_larger_sample_reuses_a_smaller(stores, photos_read):
  stores({"data.max_images": 1})
  assert 1 < len(photos_read) <= 3
  stores()
  assert len(photos_read) == 20


def test_a_missing_or_damaged_photograph_is_named(stores, root):
  photo = root / "images" / "000007.png"
  photo.write_bytes(photo.read_bytes()[:100])
  assert f"Cannot read the photograph {photo}" in stores(fails=True)
  photo.unlink()
  assert "000007.png is not under" in stores(fails=True)


def test_an_image_without_a_graph_is_refused_skipped_or_given_none(
  stores, settings, root
):
  runs.write(root / "scene_graphs.json", runs.read(root / "scene_graphs.json")[1:])
  assert "1 of 20 images have no scene graph: 1." in stores(fails=True)

  def objects(missing):
    splits = prepare(
      Sources.of(runs.tiny_config(settings | {"graphs.missing": missing}))
    ).splits
    return {e.image_id: len(e.graph.labels) for split in splits.values() for e in split}

  assert objects("skip") == {str(i): 4 for i in range(2, 21)}
  assert objects("empty") == objects("skip") | {"1": 0}
