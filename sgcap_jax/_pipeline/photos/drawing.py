"""Draws a photograph with its boxes, beside its scene graph and above its caption."""

from __future__ import annotations

import contextlib
import itertools
import textwrap
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._pipeline.photos import descriptions
from sgcap_jax._pipeline.photos.canvas import INK, Canvas, Shown
from sgcap_jax._pipeline.photos.descriptions import (
  Description,
  Entries,
  GivenGraph,
  Size,
)
from sgcap_jax._pipeline.photos.graph_layout import lay_out
from sgcap_jax._pipeline.sources.perception import Photo, load_photo
from sgcap_jax._text import english, notebooks
from sgcap_jax._text.grounding import find_phrase
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Json

if TYPE_CHECKING:
  from matplotlib.figure import Figure

_LOCK = threading.Lock()
_SIDE, _MARGIN, _CAPTION_LINE = 800, 16, 38  # All sizes in this file are in pixels.
_CELL = np.array([176, 112])  # the width and height of one graph node's grid cell
_MOST_OBJECTS, _MOST_TRIPLES = 8, 7


def draw(
  photo: Photo, description: GivenGraph, full_size: Size | None = None
) -> Image.Image:
  """Draws the photograph with its boxes, its scene graph and any caption.

  It shows the seven best triples, and eight objects at most. A phrase of the caption
  has the colour of its box. Any thread may call it, and it changes none of Matplotlib's
  settings.

  Args:
    photo: the photograph, in any form that a captioner takes. It may be downscaled.
    description: a captioner's or parser's output, or any graph that a captioner takes.
    full_size: the original's width and height, if `photo` is downscaled.
  """
  image = load_photo(photo, _upright)
  with _LOCK:
    return compose(image, description, full_size).picture()


def draw_svg(
  photo: Photo, description: GivenGraph, full_size: Size | None = None
) -> str:
  """Returns the same picture as `draw`, as SVG with editable text and shapes."""
  image = load_photo(photo, _upright)
  with locked():
    return compose(image, description, full_size).svg()


@contextlib.contextmanager
def locked() -> Iterator[None]:
  """Locks Matplotlib, which is not thread-safe, and hides its warnings about fonts."""
  with _LOCK, warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Glyph .* missing")  # SVG viewers supply fonts.
    yield


def _upright(photo: Path | Image.Image) -> Image.Image:
  return photos.upright(photo) if isinstance(photo, Image.Image) else photos.load(photo)


def _as_printed(description: GivenGraph, size: Size) -> Mapping[str, Json]:
  """Converts a description or graph to a dict of `objects` and `triples`."""
  parts = vars(description) if isinstance(description, Description) else description
  if isinstance(parts, Mapping) and all(
    isinstance(entries := parts.get(name), list)
    and all(isinstance(x, Mapping) and key in x for x in entries)
    for name, key in (("objects", "box"), ("triples", "pair"))
  ):
    return parts
  graph = descriptions.read_graph(description, size)
  printed = descriptions.printed(graph, size, has_boxes=True)
  for item in printed["objects"]:
    if item["box"] == [0, 0, *size]:  # A whole-image box stands for no box.
      item["box"] = None
  return {**(parts if isinstance(parts, Mapping) else {}), **printed}


def compose(
  photo: Image.Image,
  description: GivenGraph,
  full_size: Size | None,
  least_width: int = _SIDE,
  below: int = 0,
  kind: type[Figure] | None = None,
) -> Canvas:
  """Lays out the photograph, its boxes, the graph and the caption on a canvas.

  The canvas has `below` free pixels under them, and is a figure of the class `kind`.
  """
  full_size = full_size or photo.size
  scale = _SIDE / max(full_size)
  parts = _as_printed(description, full_size)
  width, height = (max(1, round(scale * side)) for side in full_size)
  shown = _select(parts["objects"], parts["triples"], parts.get("grounding", []))
  count = len(shown.objects)
  edges = [  # Each predicate is a node too, between its subject and its object.
    edge
    for node, (s, _, o) in enumerate(shown.triples, count)
    for edge in ((s, node), (node, o))
  ]
  cells = lay_out(count + len(shown.triples), edges)
  panel = (cells.max(axis=0, initial=-1) + 1) * _CELL
  left = max(width, _SIDE // 2)  # The graph's panel starts here.
  bottom = max(height, int(panel[1]))
  full_width = max(least_width, left + int(panel[0]) + (2 * _MARGIN if count else 0))
  caption = descriptions.text_of(parts)
  letters = (full_width - 2 * _MARGIN) // (15 if caption.isascii() else 27)
  lines = textwrap.wrap(caption, letters)
  footer = _CAPTION_LINE * len(lines) + 2 * _MARGIN if lines else 0

  canvas = Canvas(full_width, bottom + footer + below, kind)
  canvas.axes.imshow(
    photo.resize((width, height)),
    extent=(0, width, height, 0),
    origin="upper",
    aspect="equal",
    gid="photograph",
  )
  canvas.boxes(shown, scale, (left, height))
  corner = np.array([left + _MARGIN, (bottom - panel[1]) / 2])
  canvas.graph(shown, corner + (cells + 0.5) * _CELL, edges)
  colours = iter(_word_colours(caption.split(), shown.phrases))
  for row, line in enumerate(lines):
    y = bottom + _MARGIN + _CAPTION_LINE * (row + 0.5)
    words = [(word, next(colours, INK)) for word in line.split()]
    canvas.coloured_line(words, (full_width / 2, y), 26, full_width - 2 * _MARGIN)
  return canvas


def _word_colours(words: list[str], phrases: Sequence[tuple[str, str]]) -> list[str]:
  """Gives each word of a caption the colour of its phrase, or else that of ink."""
  colours, start = [INK] * len(words), 0
  for text, colour in phrases:
    phrase = text.split()
    if (first := find_phrase(words, phrase, start)) is not None:
      start = first + len(phrase)
      colours[first:start] = [colour] * len(phrase)
  return colours


def _select(objects: Entries, triples: Entries, grounding: Entries) -> Shown:
  """Picks the objects that the caption names, the best triples, and the best others."""
  # An edit of the objects can leave an entry of `grounding` that points at nothing.
  grounding = [x for x in grounding if x["object"] < len(objects)][:_MOST_OBJECTS]
  kept = dict.fromkeys(x["object"] for x in grounding)
  relations: Entries = []
  for triple in triples:
    if (
      len(relations) < _MOST_TRIPLES and len({*kept, *triple["pair"]}) <= _MOST_OBJECTS
    ):
      kept |= dict.fromkeys(triple["pair"])
      relations.append(triple)
  order = list(kept | dict.fromkeys(range(len(objects))))[:_MOST_OBJECTS]
  chosen = [objects[i] for i in order]
  labels = [item["label"] for item in chosen]
  names = [
    f"{label} {labels[: i + 1].count(label)}" if labels.count(label) > 1 else label
    for i, label in enumerate(labels)
  ]
  renumbered = [
    (order.index(x["pair"][0]), x["predicate"], order.index(x["pair"][1]))
    for x in relations
  ]
  colours, phrases = _colours(chosen), []
  for words, entries in itertools.groupby(grounding, lambda x: x["words"]):
    positions = [order.index(x["object"]) for x in entries]
    if english.is_plural(words.rpartition(" ")[2]):  # Its objects share its colour.
      for position in positions:
        colours[position] = colours[positions[0]]
      positions = positions[:1]
    phrases += [(words, colours[position]) for position in positions]
  return Shown(chosen, names, colours, renumbered, phrases)


def _colours(objects: Entries) -> list[str]:
  """Gives each object a distinct colour. A "red car" gets red, if that is free."""
  free = dict(notebooks.COLOURS)
  named = []
  for item in objects:
    words = (*item["label"].split(), *item.get("attributes", ()))
    named.append(next((free.pop(word) for word in words if word in free), None))
  rest = iter(free.values())
  return [colour or next(rest) for colour in named]
