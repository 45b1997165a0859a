"""The forms in which a program passes graphs and photographs to a captioner."""

import io
import json

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from sgcap_jax import UserError, data, inference
from sgcap_jax._pipeline.photos import descriptions
from sgcap_jax._pipeline.sources.perception import is_one, load_photo
from sgcap_jax.data._graphs.formats import graph_lines
from sgcap_jax.data._images import photos

SIZE = 200, 100
BOXES = [[0, 0, 0.5, 0.5], [0.25, 0.5, 1, 1], [0.5, 0, 1, 0.5]]
GRAPH = data.Graph.from_relations(
  ["hen", "box", "hen"], [(2, "on", 1)], BOXES, [["red"], [], []]
)
GRAPH.object_scores[1] = GRAPH.relation_scores[0] = 0.5
PRINTED = descriptions.printed(GRAPH, SIZE, has_boxes=True)
OF_ARRAYS = {
  "objects": (
    {"label": "hen", "attributes": ("red",), "box": np.array([0, 0, 100, 50])},
    {"label": np.str_("box"), "score": np.float32(0.5), "box": (50, 50, 200, 100)},
    {"label": "hen", "box": [np.float32(100), 0, 200, 50]},
  ),
  "triples": [dict(subject=np.int64(2), predicate="on", object="box", score=0.5)],
}


@pytest.mark.parametrize(
  "given",
  [
    GRAPH,
    json.loads(next(graph_lines.lines([("7", GRAPH)]))),
    PRINTED | {"file": "hens.jpg", "caption": "hens"},
    inference.RankedDescription("hens", **PRINTED, captions=[]),
    OF_ARRAYS,
  ],
)
def test_a_graph_is_the_same_in_every_form(given):
  graph = descriptions.read_graph(given, SIZE)
  assert (graph.labels, graph.predicates) == (["hen", "box", "hen"], ["on"])
  assert [*map(list, graph.attributes)] == [["red"], [], []]
  assert (graph.pairs.tolist(), graph.boxes.tolist()) == ([[2, 1]], BOXES)
  assert [*graph.object_scores, *graph.relation_scores] == [1, 0.5, 1, 0.5]


def test_a_score_may_be_an_array_of_jax():
  given = {"objects": [{"label": "hen", "score": jnp.float32(0.25)}]}
  assert descriptions.read_graph(given, SIZE).object_scores.tolist() == [0.25]


@pytest.mark.parametrize(
  ("given", "message"),
  [
    ({"objects": ["hen"], "edges": []}, "graph has the unknown key 'edges'"),
    ({"objects": [{"label": "hen", "bbox": []}]}, r"objects\[0\] has the unknown key"),
    ({"triples": [{"subject": "hen", "verb": "on"}]}, "unknown key 'verb'"),
    ({"relations": [{"subject": 0, "weight": 1}]}, "unknown key 'weight'"),
    ({"triples": [], "relations": []}, "both `triples` and `relations`"),
    ({"objects": ["hen"], "relations": [(0, "on", 1)]}, "object is 1, not from 0 to 0"),
    ({"triples": [{"subject": "hen", "pair": 0}]}, "pair should be two positions"),
  ],
)
def test_what_would_be_dropped_is_refused(given, message):
  with pytest.raises(UserError, match=message):
    descriptions.read_graph(given, SIZE)


def test_bytes_and_open_files_are_one_photograph():
  pixels = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
  Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
  for photo in (buffer, buffer.getvalue(), bytearray(buffer.getvalue())):
    assert is_one(photo)
    np.testing.assert_array_equal(load_photo(photo, photos.load), pixels)
  with pytest.raises(UserError, match="photograph in these bytes: its format is"):
    load_photo(b"hens.jpg", photos.load)
