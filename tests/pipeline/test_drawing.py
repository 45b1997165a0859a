"""Drawings of crowded graphs."""

import concurrent.futures
import itertools
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image

from sgcap_jax import data, inference
from sgcap_jax._pipeline.photos import drawing, graph_layout

PHOTO = Image.new("RGB", (640, 480), "grey")


def crowd(seed):
  """Twelve long names, whose boxes share a corner of the photograph."""
  rng = np.random.default_rng(seed)
  corner = np.array([(0, 0), (600, 440), (300, 0)][seed % 3])
  objects = [
    {
      "label": "W" * rng.integers(1, 30),
      "attributes": ["a" * rng.integers(1, 30)],
      "box": [*(corner + rng.integers(10, size=2)), *(corner + 40)],
    }
    for _ in range(12)
  ]
  triples = [
    {"predicate": "m" * rng.integers(1, 30), "pair": rng.permutation(9)[:2].tolist()}
    for _ in range(16)
  ]
  return inference.Description("WWW " * 60, objects, triples)


@pytest.mark.parametrize("seed", range(3))
def test_no_text_covers_another_or_leaves_the_picture(seed):
  canvas = drawing.compose(PHOTO, crowd(seed), None)
  extents = [text.get_window_extent() for text in canvas.axes.texts]
  assert len(extents) > 3 * 8 + 7
  assert not any(a.overlaps(b) for a, b in itertools.combinations(extents, 2))
  assert all(canvas.figure.bbox.contains(*y) for x in extents for y in x.corners())


def test_a_chain_is_laid_out_in_short_steps():
  places = graph_layout.lay_out(9, list(itertools.pairwise(range(9))))
  assert len({*map(tuple, places)}) == 9
  assert np.abs(np.diff(places, axis=0)).max() == 1


@pytest.mark.filterwarnings("error:Glyph")
def test_accented_letters_are_drawn():
  a, b = (inference.draw(PHOTO, inference.Description(x, [], [])) for x in "éñ")
  assert a.tobytes() != b.tobytes()


def test_text_stays_text_in_an_svg():
  label = "<b>&$x$\0猫"
  graph = {"objects": [{"label": label, "box": None}], "triples": []}
  svg = ElementTree.fromstring(inference.draw_svg(PHOTO, graph))
  texts = [x.text for x in svg.iter("{http://www.w3.org/2000/svg}text")]
  assert len(texts) == 1 and texts[0].startswith("<b>&$x$\\u0")


def test_every_form_of_a_photograph_and_a_graph_gives_the_same_picture(tmp_path):
  PHOTO.save(path := tmp_path / "grey.png")
  objects = [{"label": "hen", "box": [0, 0, 320, 240]}, {"label": "box", "box": None}]
  printed = {"objects": objects, "triples": [{"predicate": "on", "pair": [0, 1]}]}
  corners = [[0, 0, 0.5, 0.5], [0, 0, 1, 1]]
  graph = data.Graph.from_relations(["hen", "box"], [(0, "on", 1)], corners)
  expected = inference.draw(PHOTO, printed)
  assert inference.draw(path, graph) == expected
  assert inference.draw(np.asarray(PHOTO), graph) == expected


def test_threads_neither_change_nor_follow_the_settings_of_matplotlib(monkeypatch):
  graph = {"objects": [{"label": "$hen$", "box": [0, 0, 320, 240]}], "triples": []}
  expected = inference.draw(PHOTO, graph), inference.draw_svg(PHOTO, graph)
  odd = {"font.weight": "bold", "figure.facecolor": "black", "savefig.bbox": "tight"}
  with matplotlib.rc_context(odd), monkeypatch.context() as patch:
    changed = []
    patch.setattr(matplotlib.RcParams, "__setitem__", lambda *x: changed.append(x[1]))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
      jobs = [
        pool.submit(x, PHOTO, graph) for x in (inference.draw, inference.draw_svg) * 2
      ]
  assert tuple(job.result() for job in jobs) == expected * 2 and not changed


def test_each_phrase_has_the_colour_of_its_own_boxes():
  objects = [{"label": x, "box": [0, 0, 9, 9]} for x in ("man", "man", "dog", "dog")]
  words = ["a man", "a man", "dogs", "dogs"]
  grounding = [{"words": x, "object": i} for i, x in enumerate(words)]
  shown = drawing._select(objects, [], grounding)
  first, second, third, fourth = shown.colours
  assert len({first, second, third}) == 3 and third == fourth
  colours = drawing._word_colours(
    ["a", "man", "and", "a", "man", "with", "dogs"], shown.phrases
  )
  assert colours == [first, first, drawing.INK, second, second, drawing.INK, third]
