"""Crops, resized and recompressed copies, which share a split and do not vote."""

import io

import layouts
import numpy as np
import own_photos
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from etils.epath import Path
from PIL import Image, ImageDraw

from sgcap_jax import experiment
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.prepare.prepare import prepare
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images.copies import find_in_pictures, shrink
from sgcap_jax.data._store import builders

NOUNS = (
  *("dog", "cat", "horse", "cow", "goat", "bear"),
  *("bird", "duck", "fox", "pig", "rabbit", "zebra"),
)
SETTINGS = own_photos.CHEAP | {"graphs.source": "captions"}


def photograph(seed):
  """Noise at three scales, which has detail everywhere, as a photograph has."""
  rng = np.random.default_rng(seed)
  layers = [
    Image.fromarray(rng.integers(256, size=(n, n, 3), dtype=np.uint8)).resize(
      (160, 120)
    )
    for n in (3, 7, 24)
  ]
  return Image.blend(Image.blend(layers[0], layers[1], 0.4), layers[2], 0.2)


def frame(image, number):
  """One of seven crops, each a little further to the right and down."""
  x, y = (side * number // 60 for side in image.size)
  return image.crop((x, y, x + image.width * 9 // 10, y + image.height * 9 // 10))


def saved(image, quality):
  image.save(file := io.BytesIO(), "JPEG", quality=quality)
  return Image.open(file)


def sets_of(images):
  pictures = [image and shrink(image) for image in images]
  return sorted(find_in_pictures(len(pictures), pictures.__getitem__))


@pytest.mark.parametrize(
  "change",
  [
    lambda x: frame(x, 5),
    lambda x: saved(x, 25),
    lambda x: x.resize((80, 80)),
    lambda x: saved(frame(x, 1).resize((300, 240)), 70),
  ],
)
def test_each_copy_joins_its_original_and_no_other(change):
  originals = [*map(photograph, range(20))]
  originals += [scenes.draw(scenes.invent(0, i)) for i in range(10)]
  copies = [change(x) for x in originals]
  assert sets_of([*originals, *copies, None]) == [[i, i + 30] for i in range(30)]


def test_two_long_bursts_of_one_photograph_are_one_set():
  whole = photograph(0)
  frames = [saved(frame(whole, x), 70 + i) for x in (0, 5) for i in range(20)]
  assert sets_of([*frames, photograph(1)]) == [list(range(40))]


def test_distinct_scenes_stay_apart():
  assert sets_of([scenes.draw(scenes.invent(1, i)) for i in range(300)]) == []


def test_pictures_that_differ_in_one_part_stay_apart():
  images = [photograph(0) for _ in range(3)]
  ImageDraw.Draw(images[1]).ellipse((20, 20, 40, 40), "black")
  ImageDraw.Draw(images[2]).ellipse((20, 20, 40, 40), "white")
  assert sets_of(images) == []


def test_a_lone_shape_in_another_place_is_another_drawing():
  images = [Image.new("RGB", (96, 96), "white") for _ in range(6)]
  for left, image in zip((20, 23, 26, 29, 32, 20), images, strict=True):
    ImageDraw.Draw(image).ellipse((left, 30, left + 30, 60), "red")
  assert sets_of([saved(x, 80) for x in images]) == [[0, 5]]


def write_bursts(root, columns="", cells=lambda burst, number: "", are_alike=True):
  """Twelve bursts of seven frames. Each burst's caption has a noun of its own."""
  root.mkdir()
  rows = [f"file_name,caption{columns}"]
  for burst, noun in enumerate(NOUNS):
    for number in range(7):
      whole = photograph(burst if are_alike else 7 * burst + number)
      frame(whole, number).save(root / f"{noun}{number}.jpg")
      rows.append(f"{noun}{number}.jpg,A {noun} on the grass.{cells(burst, number)}")
  (root / "captions.csv").write_text("\n".join(rows))
  return root


def test_a_burst_stays_in_one_split(tmp_path):
  splits = layouts.splits(write_bursts(tmp_path / "photos"))
  of_bursts = [{splits[f"{noun}{i}.jpg"] for i in range(7)} for noun in NOUNS]
  assert sorted(map(sorted, of_bursts)) == [["test"], *[["train"]] * 10, ["val"]]


def split_of_frame(burst, number):
  return "," + {5: "val", 6: "test"}.get(number, "train")


@pytest.mark.parametrize(
  "layout",
  [
    (),
    (",split", split_of_frame),  # The owner's splits part each burst.
    (",group", lambda burst, number: f",day {burst}", False),
  ],
)
def test_no_burst_or_group_votes_for_its_own_images(tmp_path, layout):
  root = write_bursts(tmp_path / "photos", *layout)
  config = experiment.load_config("custom.py", SETTINGS | {"data.root": root})
  prepared = prepare(Sources.of(resolve.fitted(config)))
  for examples in prepared.splits.values():
    for example in examples:
      assert example.file_name[:-5] not in example.graph.labels
      assert "grass" in example.graph.labels

  # `caption` has the stored index alone, and no group of the photograph.
  index, train = (
    GraphIndex.from_bytes(prepared.index.to_bytes()),
    prepared.splits["train"],
  )
  features = np.array(
    [prepared.stores["regions"][x.regions_row]["whole"] for x in train]
  )
  for example, graph in zip(train, index.graphs(features), strict=True):
    assert graph.labels[: len(example.graph.labels)] == example.graph.labels


def test_a_record_of_captions_from_before_groups_were_stored_is_read(tmp_path):
  files = layouts.importer(
    layouts.write(tmp_path / "a", {"a.csv": layouts.table(["1.jpg"])})
  )
  features = builders.SgcapCaptions(Path(tmp_path), "key", {}).info.features
  earlier = {name: x for name, x in features.items() if name != "group"}
  writer = ArrayRecordWriter(str(shard := tmp_path / "shard"), "group_size:1")
  writer.write(builders.serialize(files.captions[0], earlier))
  writer.close()
  record = builders.RecordReader([Path(shard)], 1, features)[0]
  assert (record["captions"], record["group"]) == (["A dog"], [])
