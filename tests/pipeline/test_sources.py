"""Graphs that are computed: names across vocabularies, geometry, and the control."""

import numpy as np
import pytest
import runs
import tiny_detr
from parsing_samples import iou
from PIL import Image

from sgcap_jax import UserError
from sgcap_jax._pipeline.config.sections import DetectorSettings
from sgcap_jax._pipeline.sources import scene_graphs
from sgcap_jax._pipeline.sources.regions import Detector
from sgcap_jax._pipeline.sources.scene_graphs import match_labels, sure_objects
from sgcap_jax._pipeline.sources.source import Inputs
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Graph


def test_names_match_themselves_then_their_synonyms_and_the_users_word_wins():
  names, classes = (
    ["person", "couch", "tv", "zebra"],
    ["man", "people", "couch", "sofa"],
  )
  expected = {"person": "man", "couch": "couch", "tv": None, "zebra": None}
  assert match_labels(names, classes) == expected
  own = " Person = people, zebra=man,"
  assert match_labels(names, classes, own) == (
    expected | {"person": "people", "zebra": "man"}
  )


@pytest.mark.parametrize(
  ("own", "message"),
  [
    ("person:man", "Write it as"),
    ("person=man;tv=man", "Write it as"),
    ("tv=man,tv=boy", "Keep one"),
    ("man=person", "the detector's labels are person, tv"),
    ("tv=screen", "the parser's classes are man"),
  ],
)
def test_a_wrong_map_is_named(own, message):
  with pytest.raises(UserError, match=message):
    match_labels(["person", "tv"], ["man"], own)


def test_spatial_relations_are_those_that_the_scenes_were_drawn_with():
  converse = {"above": "below", "left of": "right of", "inside": "around"}
  converse |= {b: a for a, b in converse.items()}
  for scene in (scenes.invent(0, i) for i in range(100)):
    graph = scene_graphs.relate(
      Graph.certain(scene.labels, np.divide(scene.boxes, 96), [])
    )
    rows = zip(graph.pairs.tolist(), graph.predicates, strict=True)
    found = {(s, p, o) for (s, o), p in rows}
    assert len(found) == 6
    assert all({(s, p, o), (o, converse[p], s)} & found for s, p, o in scene.relations)


def test_like_boxes_overlap_and_near_ones_come_first():
  boxes = [[0.8, 0, 0.9, 0.1], [0, 0, 0.3, 0.3], [0, 0, 0.3, 0.4]]
  graph = graphs.keep_best(
    scene_graphs.relate(Graph.certain([*"abc"], boxes, [])), 3, 2
  )
  assert graph.predicates == ["overlapping", "right of"]
  for count in (0, 1):
    assert (
      scene_graphs.relate(Graph.certain(["a"] * count, boxes[:count], [])).predicates
      == []
    )


def test_any_aspect_ratio_gives_one_of_three_shapes(tmp_path):
  detector = Detector(
    DetectorSettings(str(tiny_detr.write(tmp_path)), 320, 0.5), 5, None
  )
  sizes = [(1, 900), (480, 640), (1, 1), (500, 450), (640, 480), (4000, 30)]
  shapes = [detector.resize(Image.new("RGB", size)).shape[:2] for size in sizes]
  assert shapes == [(384, 256)] * 2 + [(320, 320)] * 2 + [(256, 384)] * 2


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"dilation": True}, "dilation must be False"),
    ({"model_type": "yolos"}, "model_type must be 'detr'"),
    ({"id2label": {"1": "cat"}}, "no id2label that counts from 0"),
    ({"decoder_layers": 2}, "is not a DETR"),
  ],
)
def test_another_kind_of_detector_is_refused(tmp_path, changes, message):
  with pytest.raises(UserError, match=message):
    detector = Detector(
      DetectorSettings(str(tiny_detr.write(tmp_path, **changes)), 64, 0.5), 5, None
    )
    next(detector([Inputs(detector.resize(Image.new("RGB", (8, 8))), None)]))


@runs.exhaustive
def test_the_real_detr_finds_the_large_objects_that_people_boxed(
  downloads, real_photos
):
  truth = runs.read(real_photos[0].parents[1] / "annotations/instances_val2017.json")
  names = {category["id"]: category["name"] for category in truth["categories"]}
  detector, found = (
    Detector(DetectorSettings("facebook/detr-resnet-50", 320, 0.5), 36, None),
    [],
  )
  for path in real_photos:
    image = photos.load(path)
    (detections,) = detector([Inputs(detector.resize(image), None)])
    sure = sure_objects(detections, threshold=0.5, most=36)
    boxes = sure.boxes * (image.size + image.size)
    for item in truth["annotations"]:
      x, y, w, h = item["bbox"]
      if item["image_id"] == int(path.stem) and min(w, h) > 64:
        same = boxes[np.array(sure.labels, str) == names[item["category_id"]]]
        found.append(any(iou(box, (x, y, x + w, y + h)) >= 0.5 for box in same))
  assert len(found) > 20
  # It finds 24 of 33; five of the rest are a herd of goats, boxed as sheep.
  assert np.mean(found) > 0.6
