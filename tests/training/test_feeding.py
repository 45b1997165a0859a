"""From a store's files to the devices."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from sgcap_jax import UserError
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data import Dataset, Example
from sgcap_jax.data._batches.batching import Batches, StoredExample
from sgcap_jax.data._store import builders
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.data._store.store import Store
from sgcap_jax.training._feeding import Feeder

IMAGES = 21


@pytest.fixture
def store(tmp_path, monkeypatch):
  """Images with 0 to 3 detections, in three shards."""
  monkeypatch.setattr(builders.SgcapDetections, "SHARD_SIZE", 8)
  rng = np.random.default_rng(0)

  def record(count):
    return dict(
      features=rng.random((count, 5)).astype(np.float16),
      boxes=rng.random((count, 4), np.float32),
      whole=rng.random(5).astype(np.float16),
      labels=["café", "", "a b"][:count],
      scores=rng.random(count, np.float32),
    )

  store = Store(
    builders.SgcapDetections, tmp_path, Fingerprint(dict(count=3, width=5), {})
  )
  ids = [str(i) for i in range(IMAGES)]
  store.write(ids, lambda some: (record(int(i) % 4) for i in some))
  return store


def batches(store):
  examples = [StoredExample(i, ["a"], ["a"], None, int(i)) for i in reversed(store.ids)]
  words, limits = Vocabulary("a"), dict(max_length=2, max_objects=1, max_relations=1)
  return Batches(examples, store, words=words, labels=words, **limits)


def test_records_are_what_tfds_reads(store):
  source = store._builder.as_data_source("images")
  for position in range(IMAGES):
    ours, theirs = store[position], source[position]
    assert ours.pop("image_id") == theirs.pop("image_id").decode() == str(position)
    assert ours.pop("labels") == [label.decode() for label in theirs.pop("labels")]
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
      np.testing.assert_array_equal(array, theirs[name], strict=True)


def test_padded_regions_are_zero(store, monkeypatch):
  monkeypatch.setattr(np, "empty", np.ones)
  regions = batches(store).load(np.arange(IMAGES)).regions
  assert regions.mask.sum(axis=1).tolist() == [i % 4 for i in range(IMAGES)][::-1]
  assert regions.features[regions.mask].all()
  assert not regions.features[~regions.mask].any()


def test_a_damaged_record_is_an_error_that_names_its_shard(store):
  path = store._shards()[1][0]
  whole = store[9]["whole"].tobytes()
  path.write_bytes(path.read_bytes().replace(whole, whole[::-1]))
  with pytest.raises(UserError, match=path.name):
    Store(builders.SgcapDetections, store._data_dir, store.fingerprint)[9]


@pytest.mark.parametrize("start", [0, 2])
def test_resident_features_give_the_same_batches_and_end_the_reading(
  store, start, monkeypatch
):
  data, parallel = batches(store), Parallel()
  streamed, resident = (Feeder(data, parallel, 8, keeps) for keeps in (False, True))

  def read(feeder, seed):
    return jax.device_get(list(feeder.batches(seed, start, 20)))

  expected = [read(streamed, seed) for seed in (0, 1)]
  found = [read(resident, 0)]
  monkeypatch.delattr(Store, "__getitem__")
  found.append(read(resident, 1))
  jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_features_that_a_dataset_augments_are_read_in_every_epoch():
  class Noisy:
    reads = itertools.count()

    def __len__(self):
      return 4

    def __getitem__(self, position):
      return Example("a dog", np.full((1, 2), next(self.reads), np.float32))

  feeder = Feeder(Dataset(Noisy()), Parallel(), 4, resident=True)
  features = [x.regions.features for x in feeder.batches(0, 0, 5)]
  assert len(np.unique(features)) == 5 * 4


@pytest.mark.parametrize(
  ("memory", "stays"), [(None, False), (4000, False), (6000, True)]
)
def test_features_stay_by_default_where_they_fit(store, memory, stays):
  @dataclasses.dataclass
  class Device:
    def memory_stats(self):
      return memory and {"bytes_limit": memory}

  parallel = Parallel()
  parallel.own_devices = [Device()]
  # An image takes 91 bytes, and all of them 1,911: 40% of 4,778.
  assert (Feeder(batches(store), parallel, 8, None)._table is not None) == stays
