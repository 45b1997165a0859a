"""The files that parsers learn from: VRD, VG150 and Visual Genome."""

import json

import h5py
import numpy as np
import pytest
import runs
import writers
from etils.epath import Path
from PIL import ExifTags, Image

from sgcap_jax import UserError, vision
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.parsing.corpus import Corpus
from sgcap_jax.data._batches.batching import GraphBatches
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._graphs import annotations
from sgcap_jax.data._io.issues import DataIssues

MAN = {"category": 0, "bbox": [10, 90, 20, 100]}
HORSE = {"category": 1, "bbox": [50, 100, 0, 250]}
RIDES = {"predicate": 1, "subject": MAN, "object": HORSE}


def read(root):
  return annotations.read(annotations.find(root, "data.root"), DataIssues())


def triples(graph):
  rows = zip(graph.pairs, graph.predicates, strict=True)
  return [(graph.labels[s], p, graph.labels[o]) for (s, o), p in rows]


@pytest.fixture
def vrd(tmp_path):
  size = {"width": 200, "height": 100}
  files = {
    "objects": ["Man", "horse"],
    "predicates": ["near", "ride"],
    "annotations_train": {
      "a.jpg": [RIDES, RIDES, RIDES | {"predicate": "0"}],
      "b.jpg": [],
    },
    "annotations_test": {"c.jpg": [RIDES]},
    "train_image_metadata": {"a.jpg": size},
    "test_image_metadata": {"c.gif": size},
  }
  for name, content in files.items():
    runs.write(tmp_path / f"{name}.json", content)
  return tmp_path


def test_vrd_boxes_are_y_first_and_objects_are_merged(vrd):
  a, b, c = read(vrd).images
  assert [x.split for x in (a, b, c)] == ["train", "train", "test"]
  assert triples(a.graph) == [("man", p, "horse") for p in ("ride", "ride", "near")]
  for image in (a, c):
    np.testing.assert_allclose(
      image.graph.boxes, [[0.1, 0.1, 0.5, 0.9], [0, 0.5, 1, 1]]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_vrd_reads_the_same_as_an_editor_saves_it(vrd, encoding):
  expected = triples(read(vrd).images[0].graph)
  for file in vrd.glob("*.json"):
    text = json.dumps(runs.read(file), indent=1).replace("\n", "\r\n")
    file.write_bytes(text.encode(encoding))
  assert triples(read(vrd).images[0].graph) == expected


def test_vrd_takes_a_missing_size_from_the_photograph(vrd):
  (vrd / "test_image_metadata.json").unlink()
  with pytest.raises(UserError, match=r"c\.jpg: its size is not known"):
    read(vrd)
  (vrd / "sg_test_images").mkdir()
  Image.new("RGB", (400, 200)).save(vrd / "sg_test_images" / "c.gif")
  np.testing.assert_allclose(
    read(vrd).images[2].graph.boxes[0], [0.05, 0.05, 0.25, 0.45]
  )


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"predicate": 2}, "predicate is 2, not from 0 to 1"),
    ({"predicate": -1}, "predicate is -1"),
    ({"subject": MAN | {"bbox": [20, 10, 100, 90]}}, r"\[top, bottom, left, right\]"),
    ({"subject": MAN | {"bbox": [1, 2, 3]}}, r"bbox is \[1, 2, 3\]"),
    ({"object": None}, "'object' should be an object"),
  ],
)
def test_bad_vrd_is_named(vrd, change, message):
  runs.write(vrd / "annotations_test.json", {"c.jpg": [RIDES | change]})
  with pytest.raises(UserError, match=rf"c\.jpg\[0\].*{message}"):
    read(vrd)


def test_the_real_vrd_has_its_published_counts(real_data):
  found = read(real_data / "vrd")
  assert (len(found.classes), len(found.predicates)) == (100, 70)
  for split, counts in {"train": (4000, 30355), "test": (1000, 7638)}.items():
    sizes = [len(x.graph.predicates) for x in found.images if x.split == split]
    assert (len(sizes), sum(sizes)) == counts
  graphs = (image.graph for image in found.images)
  skies = [
    b for g in graphs for b, x in zip(g.boxes, g.labels, strict=True) if x == "sky"
  ]
  np.testing.assert_allclose(np.median(skies, axis=0), [0, 0, 1, 0.45], atol=0.1)


WIDE, TALL = {"width": 512, "height": 256}, {"width": 100, "height": 400}
IMAGES = [
  {"image_id": 1, "coco_id": None, **TALL},
  {"image_id": 1592, "coco_id": None, **TALL},
  {"image_id": 3, "coco_id": None, **TALL},
  {"image_id": 4, "coco_id": 9, **WIDE},
]
DICTIONARIES = {
  "idx_to_label": {"2": "man", "1": "horse"},
  "idx_to_predicate": {"1": "in front of", "2": "on"},
}


def write_vg150(root, images=IMAGES, dictionaries=DICTIONARIES, **changes):
  arrays = {
    "split": [0, 0, 2],
    "img_to_first_box": [0, -1, 1],
    "img_to_last_box": [0, -1, 2],
    "img_to_first_rel": [-1, -1, 0],
    "img_to_last_rel": [-1, -1, 0],
    "labels": [[1], [1], [2]],
    "boxes_1024": [[128, 512, 256, 1024], [512, 384, 1024, 257], [384, 128, 256, 256]],
    "relationships": [[2, 1]],
    "predicates": [[2]],
  }
  with h5py.File(root / "VG-SGG.h5", "w") as file:
    file.update(arrays | changes)
  runs.write(root / "VG-SGG-dicts.json", dictionaries)
  runs.write(root / "image_data.json", images)
  return root


def test_vg150_rows_skip_the_corrupt_images_and_boxes_are_centred(tmp_path):
  first, empty, last = read(write_vg150(tmp_path)).images
  assert (empty.image_id, empty.graph.labels) == ("3", [])
  assert (last.image_id, last.coco_id, last.split) == ("4", "9", "test")
  assert triples(last.graph) == [("man", "on", "horse")]
  assert first.graph.boxes.tolist() == [[0, 0, 1, 1]]
  assert last.graph.boxes.tolist() == [[0, 0.5, 1, 1], [0.25, 0, 0.5, 0.5]]


def test_vg150s_real_dictionaries(real_data, tmp_path):
  dictionaries = runs.read(real_data / "specimens" / "vg150" / "VG-SGG-dicts.json")
  found = read(write_vg150(tmp_path, dictionaries=dictionaries))
  assert (len(found.classes), len(found.predicates)) == (150, 50)
  assert triples(found.images[2].graph) == [("animal", "across", "airplane")]


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"images": IMAGES[:2]}, "joined by position"),
    ({"images": IMAGES[::-1]}, "reach far past the size"),
    ({"labels": [[1], [3], [2]]}, "labels has 3, not from 1 to 2"),
    ({"predicates": [[0]]}, "predicates has 0"),
    ({"relationships": [[1, 0]]}, "a box of another image"),
    ({"img_to_last_box": [0, -1, 3]}, "past the end"),
    ({"split": [0, 0, 5]}, "split is 5"),
    ({"dictionaries": {}}, "has no 'idx_to_label'"),
  ],
)
def test_bad_vg150_is_named(tmp_path, changes, message):
  with pytest.raises(UserError, match=message):
    read(write_vg150(tmp_path, **changes))


def test_a_file_that_is_not_hdf5_is_named(tmp_path):
  (write_vg150(tmp_path) / "VG-SGG.h5").write_text("<html>Sign in</html>")
  with pytest.raises(UserError, match="is not VG150's HDF5"):
    read(tmp_path)


def corpus(root, preset="labels", held_out=(), **data):
  settings = {f"data.{k}": v for k, v in {"root": root, **data}.items()}
  settings["regions.backbone"] = "tiny"
  config = configs.override(configs.from_file(f"parser.py:{preset}"), settings)
  return Corpus(ParserSettings.read(config), held_out=held_out)


def ids(corpus, split):
  return {image.image_id for image in corpus.batches(split).images}


def test_held_out_images_are_neither_trained_nor_validated_on(tmp_path):
  root, held_out = scenes.write(tmp_path, 80, 0), {str(i) for i in range(30)}
  whole, cut = corpus(root), corpus(root, held_out=held_out)
  for split in ("train", "val"):
    assert ids(cut, split) == ids(whole, split) - held_out != ids(whole, split)
  assert ids(cut, "test") == ids(whole, "test")
  assert cut.summary()["left_out"]["held out"] == 29 - len(ids(cut, "test") & held_out)


def test_each_image_is_tested_on_in_one_fold(tmp_path):
  root = scenes.write(tmp_path, 80, 0)
  folds = [corpus(root, fold=fold, test_fraction=0.25) for fold in range(4)]
  images = sorted(i for split in ("train", "val", "test") for i in ids(folds[0], split))
  assert sorted(i for fold in folds for i in ids(fold, "test")) == images
  for fold in folds:
    assert not ids(fold, "test") & (ids(fold, "train") | ids(fold, "val"))
  (own := tmp_path / "own").mkdir()
  with pytest.raises(UserError, match="has its own splits"):
    corpus(write_vg150(own), fold=1).summary()


def test_shuffled_photographs_stay_in_their_split_and_leave_their_graphs(tmp_path):
  root = scenes.write(tmp_path, 40, 0)
  true, shuffled = (
    next(corpus(root, "small", shuffle_photos=x).batches("train").batches(40))
    for x in (False, True)
  )
  np.testing.assert_array_equal(shuffled.graph.boxes, true.graph.boxes)
  assert (shuffled.pixels != true.pixels).any(axis=(1, 2, 3)).all()
  assert set(map(bytes, shuffled.pixels)) == set(map(bytes, true.pixels))


def test_cached_maps_are_the_backbones_and_are_computed_once(tmp_path, monkeypatch):
  root, index = scenes.write(tmp_path, 20, 0), np.arange(3)
  corpus(root, "small", dir=tmp_path).inputs("train")
  backbone = vision.load_backbone("tiny")
  monkeypatch.delattr("sgcap_jax._pipeline.parsing.corpus.PerImage")
  again = corpus(root, "small", dir=tmp_path, shuffle_photos=True)
  cached, pixels = again.inputs("train"), again.batches("train").load(index).pixels
  np.testing.assert_allclose(
    cached.load(index).features, backbone(pixels).fine, rtol=1e-3, atol=1e-4
  )
  for file in tmp_path.glob("sgcap_maps/*/*"):
    file.write_bytes(file.read_bytes()[:100])
  with pytest.raises(UserError, match="Delete it, and it is computed again"):
    cached.load(index)


def test_free_labels_are_cut_to_the_commonest_of_the_training_split(tmp_path):
  cut = corpus(scenes.write(tmp_path, 80, 0), max_classes=9, max_predicates=4)
  assert list(map(len, cut.vocabulary)) == [9, 4]
  for graph in cut.batches("train").graphs():
    assert min(*graph.labels, *graph.predicates) > 0


def test_cocos_photographs_are_joined_by_coco_id(tmp_path):
  root, coco = scenes.write(tmp_path, 40, 0), tmp_path / "coco" / "val2014"
  entries = runs.read(root / "image_data.json")
  runs.write(
    root / "image_data.json", [x | {"coco_id": 41 - x["coco_id"]} for x in entries]
  )
  expected = corpus(root, "small").batches("val").load(np.arange(2)).pixels
  (root / "images").rename(tmp_path / "away")
  with pytest.raises(UserError, match=r"no graph in .* has a photograph"):
    corpus(root, "small").summary()
  coco.mkdir(parents=True)
  for file in (tmp_path / "away").iterdir():
    file.rename(coco / f"COCO_val2014_{41 - int(file.stem):012d}.png")
  joined = corpus(root, "small", photos=coco.parent)
  np.testing.assert_array_equal(
    joined.batches("val").load(np.arange(2)).pixels, expected
  )


def split_ids(images):
  found = annotations.split(images, 0, 0.1, 0.1)
  return {name: [x.image_id for x in xs] for name, xs in found.items()}


def test_each_split_of_sgg_benchmark_has_its_own_ids_and_photographs(tmp_path):
  images = [x | {"name": "a.jpg"} for x in writers.invent(0)]
  files = annotations.find(writers.coco_relations(tmp_path, images), "data.root")
  found = annotations.read(files, DataIssues())
  assert (found.classes, found.predicates) == (writers.CLASSES, writers.PREDICATES)
  ids = dict(train=["train/a.jpg"], val=["valid/a.jpg"], test=["test/a.jpg"])
  assert split_ids(found.images) == ids
  assert [x.graph.labels for x in found.images] == [
    images[i]["labels"] for i in (2, 0, 1)
  ]
  assert len(files.by_name()) == 3
  expected = {name: tmp_path / name for (name,) in ids.values()}
  for path in expected.values():
    path.touch()
  located = annotations.locate_photos(found.images, tmp_path, None)
  assert {i: str(x) for i, x in located.items()} == {
    i: str(x) for i, x in expected.items()
  }


def test_a_file_for_each_split_may_have_visual_genomes_images(tmp_path):
  images = [x | {"name": f"{x['genome']}.jpg"} for x in writers.invent(0)]
  writers.image_data(tmp_path, images)
  writers.relations_file(tmp_path / "train_relations.json", images[:2])
  writers.relations_file(tmp_path / "val_relations.json", images[2:])
  found = read(tmp_path).images
  assert [x.coco_id for x in found] == ["1", "2", "3"]
  assert split_ids(found) == dict(train=["3.jpg"], val=["2.jpg"], test=["1.jpg"])


def test_gqas_validation_images_are_tested_on_and_never_trained_on(tmp_path):
  images = writers.invent(0, 30)
  files = annotations.find(writers.gqa(tmp_path, images), "data.root")
  found = split_ids(annotations.read(files, DataIssues()).images)
  assert found["test"] == [str(x["genome"]) for x in images[:1]]
  assert [len(found[name]) for name in ("train", "val")] == [26, 3]


def test_a_parser_does_not_choose_between_two_photographs(tmp_path):
  images = read(writers.scene_graphs(tmp_path, writers.invent(0, 1))).images
  root = Path(tmp_path)

  def located(name, content):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(content)
    return annotations.locate_photos(images, root, None)

  assert located("images/1.jpg", "photo") == {"1": root / "images/1.jpg"}
  assert located("images/1.png", "mask") == {"1": root / "images/1.jpg"}
  assert located("VG_100K/1.jpg", "") == {"1": root / "images/1.jpg"}
  with pytest.raises(UserError, match=r"images/1\.jpg and .*VG_100K/1\.jpg are"):
    located("VG_100K/1.jpg", "other")


@pytest.mark.parametrize("is_upright", [True, False])
def test_a_turned_photograph_is_read_in_the_frame_of_its_boxes(tmp_path, is_upright):
  size = dict(width=256, height=512) if is_upright else dict(width=512, height=256)
  image = writers.invent(0)[0] | dict(name="a.png", size=size)
  writers.relations_file(tmp_path / "relations.json", [image])
  stored, exif = Image.new("L", (512, 256)), Image.Exif()
  stored.paste(255, (0, 0, 256, 256))
  exif[ExifTags.Base.Orientation] = 6
  stored.save(tmp_path / "a.png", exif=exif)
  found = read(tmp_path)
  paths = annotations.locate_photos(found.images, tmp_path, None)
  batches = GraphBatches(found.images, found.classes, found.predicates, paths, 2)
  is_white = batches.load(np.zeros(1, int)).pixels[0, ..., 0] > 127
  assert is_white.tolist() == ([[1, 1], [0, 0]] if is_upright else [[1, 0], [1, 0]])
