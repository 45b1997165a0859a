"""Visual Genome's files."""

import numpy as np
import pytest
import runs
import writers

from sgcap_jax import UserError
from sgcap_jax.data._records import Graph

IMAGE = {"image_id": 7, "coco_id": 42, "width": 200, "height": 100}
MAN = {
  "object_id": 90,
  "names": [" Tall  Man", "guy"],
  "x": 20,
  "y": 20,
  "w": 80,
  "h": 99,
}
HORSE = {"object_id": "5", "name": "horse", "x": 0, "y": 50, "w": 50, "h": 25}
RIDES = {"subject_id": 90, "predicate": "ON", "object_id": 5}


def graph(objects=(MAN, HORSE), relationships=(RIDES,), image_id=7):
  return {"image_id": image_id, "objects": objects, "relationships": relationships}


@pytest.fixture
def read(tmp_path):
  writers.coco(tmp_path, [{"id": 42, "name": "a.jpg", "size": {}}])

  def read(graphs, images=(IMAGE,)):
    runs.write(tmp_path / "image_data.json", images)
    path = runs.write(tmp_path / "scene_graphs.json", graphs)
    found = writers.records(tmp_path, "graphs", path.parent)
    return {image_id: Graph(**record) for image_id, record in found.items()}

  return read


def test_a_graph_comes_under_its_coco_id_with_clipped_fractions_for_boxes(read):
  unusable = [
    RIDES | {"object_id": 90},
    RIDES | {"object_id": 1},
    RIDES | {"predicate": ""},
  ]
  ((coco_id, found),) = read([graph(relationships=[RIDES, RIDES, *unusable])]).items()
  assert (coco_id, found.labels, found.predicates) == (
    "42",
    ["tall man", "horse"],
    ["on"],
  )
  assert found.pairs.tolist() == [[0, 1]]
  np.testing.assert_allclose(found.boxes, [[0.1, 0.2, 0.5, 1], [0, 0.5, 0.25, 0.75]])


def test_of_two_graphs_of_a_photograph_the_richer_is_kept(read):
  images = [IMAGE, IMAGE | {"image_id": 8}, IMAGE | {"image_id": 9, "coco_id": None}]
  graphs = [graph([], [], 8), graph(), graph(image_id=9)]
  for order in (graphs, graphs[::-1]):
    assert {i: g.predicates for i, g in read(order, images).items()} == {"42": ["on"]}


@pytest.mark.parametrize(
  ("graphs", "image", "message"),
  [
    ([graph(image_id=8)], {}, "has image 8, but"),
    ([graph()], {"width": None}, "image 7: 'width' should be a number"),
    ([graph()], {"height": 0}, "should be positive"),
    ([graph()], {"coco_id": None}, "No graph in"),
    ([graph([MAN | {"w": -1}])], {}, "object 90 has a negative size"),
    ([graph([MAN | {"x": float("nan")}])], {}, "'x' should be a number"),
    ([{"image_id": 7, "objects": []}], {}, "has no 'relationships'"),
  ],
)
def test_bad_graphs_are_named(read, graphs, image, message):
  with pytest.raises(UserError, match=message):
    read(graphs, [IMAGE | image])
