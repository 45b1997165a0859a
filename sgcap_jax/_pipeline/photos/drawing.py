"""Draws a photograph with its boxes, beside its scene graph and above its caption."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import math
import textwrap
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._pipeline.photos import descriptions
from sgcap_jax._pipeline.photos.descriptions import (
  Description,
  Entries,
  GivenGraph,
  Size,
)
from sgcap_jax._pipeline.sources.perception import Photo, load_photo
from sgcap_jax._runtime.terminal import escaped
from sgcap_jax._text import english, notebooks
from sgcap_jax._text.grounding import find_phrase
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Json

if TYPE_CHECKING:
  from matplotlib.figure import Figure
  from matplotlib.patches import Patch
  from matplotlib.text import Text

_LOCK = threading.Lock()
_SIDE, _MARGIN, _CAPTION_LINE = 800, 16, 38  # All sizes in this file are in pixels.
_CELL = np.array([176, 112])  # the width and height of one graph node's grid cell
_WIDEST_LABEL = 126
_BASELINE = 0.27  # A text's baseline lies this share of its size below its middle.
_MOST_OBJECTS, _MOST_TRIPLES = 8, 7
_INK, _GREY = "#212529", "#6c757d"
# Matplotlib ships the first font. The others, if installed, add other scripts.
_FONTS = (
  *("DejaVu Sans", "Noto Sans CJK JP", "Hiragino Sans GB", "Microsoft YaHei"),
  *("Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS"),
)
_COLUMNS, _ROWS = 5, 5
_CELLS = np.array([(x, y) for y in range(_ROWS) for x in range(_COLUMNS)], float)
_STEPS_PER_NODE = 400
# A layout costs the squared lengths of its edges, plus these penalties.
_CROSSING, _THROUGH_NODE, _OFF_CENTRE = 4.0, 12.0, 0.05


class _Shown(NamedTuple):
  """The part of a graph that is drawn. Its triples hold indices into `objects`."""

  objects: Entries
  names: list[str]
  colours: list[str]
  triples: list[tuple[int, str, int]]
  phrases: list[tuple[str, str]]  # the caption's grounded phrases, with their colours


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
  cells = _lay_out(count + len(shown.triples), edges)
  cells -= cells.min(axis=0, initial=_COLUMNS)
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
    words = [(word, next(colours, _INK)) for word in line.split()]
    canvas.coloured_line(words, (full_width / 2, y), 26, full_width - 2 * _MARGIN)
  return canvas


def _word_colours(words: list[str], phrases: Sequence[tuple[str, str]]) -> list[str]:
  """Gives each word of a caption the colour of its phrase, or else that of ink."""
  colours, start = [_INK] * len(words), 0
  for text, colour in phrases:
    phrase = text.split()
    if (first := find_phrase(words, phrase, start)) is not None:
      start = first + len(phrase)
      colours[first:start] = [colour] * len(phrase)
  return colours


def _select(objects: Entries, triples: Entries, grounding: Entries) -> _Shown:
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
  return _Shown(chosen, names, colours, renumbered, phrases)


def _colours(objects: Entries) -> list[str]:
  """Gives each object a distinct colour. A "red car" gets red, if that is free."""
  free = dict(notebooks.COLOURS)
  named = []
  for item in objects:
    words = (*item["label"].split(), *item.get("attributes", ()))
    named.append(next((free.pop(word) for word in words if word in free), None))
  rest = iter(free.values())
  return [colour or next(rest) for colour in named]


class Canvas:
  """A Matplotlib figure whose coordinates are pixels from the top left."""

  def __init__(self, width: int, height: int, kind: type[Figure] | None) -> None:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.font_manager import get_font_names

    inches = (width + 0.01) / 72, (height + 0.01) / 72
    self.height = height
    self.figure = (kind or Figure)(inches, 72, facecolor="white", frameon=True)
    self.figure.set_layout_engine("none")
    self._raster = FigureCanvasAgg(self.figure)
    installed = set(get_font_names())
    self._fonts = [font for font in _FONTS if font in installed]
    self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    self.axes.set_axis_off()

  def picture(self) -> Image.Image:
    self._raster.draw()
    return Image.fromarray(np.asarray(self._raster.buffer_rgba())).convert("RGB")

  def svg(self) -> str:
    """Returns the figure as SVG.

    Matplotlib gives editable text and reproducible ids only through global settings. To
    leave those alone, this method writes the text elements itself. It also turns off
    clipping, since clip paths get random ids.
    """
    from matplotlib.backends.backend_svg import FigureCanvasSVG

    for artist in self.axes.get_children():
      artist.set_clip_on(False)
    fonts = ", ".join([*(f"'{font}'" for font in self._fonts), "sans-serif"])
    elements = []
    for text in self.axes.texts:
      text.set_visible(False)
      x, y = text.get_position()
      size = float(text.get_fontsize())
      style = {
        "x": f"{x:.1f}",
        "y": f"{y + _BASELINE * size * (text.get_verticalalignment() == 'center'):.1f}",
        "fill": str(text.get_color()),
        "font-family": fonts,
        "font-size": f"{size:.1f}",
        "font-style": text.get_fontstyle(),
        "text-anchor": "middle",
      }
      element = ElementTree.Element("text", style)
      element.text = text.get_text()
      elements.append(f" {ElementTree.tostring(element, 'unicode')}\n")
    file = io.StringIO()
    FigureCanvasSVG(self.figure).print_svg(file, metadata={"Date": None})
    return file.getvalue().replace("</svg>", "".join([*elements, "</svg>"]))

  def text(
    self,
    words: str,
    place: tuple[float, float],
    size: float,
    room: int,
    **style: object,
  ) -> Text:
    """Adds centred text, shrinking and then truncating it to fit `room` pixels."""
    words = escaped(" ".join(words.split()))[:300]
    font = dict(family=self._fonts, size=size, style="normal", weight="normal")
    plain = dict(color=_INK, ha="center", va="center", parse_math=False, usetex=False)
    text = self.axes.text(*place, words, font | plain | style)
    if (width := text.get_window_extent().width) > room:
      text.set_fontsize(size * max(0.7, 0.97 * room / width))
    while (width := text.get_window_extent().width) > room:
      words = words[: min(len(words) - 1, int(len(words) * room / width))]
      text.set_text(f"{words}\u2026")
    return text

  def coloured_line(
    self,
    words: list[tuple[str, str]],
    place: tuple[float, float],
    size: float,
    room: int,
  ) -> None:
    """Adds a centred line of words that each have a colour, fitted to `room` pixels."""
    line = self.text(" ".join(word for word, _ in words), place, size, room)
    if all(colour == _INK for _, colour in words):
      return
    size, left = (
      float(line.get_fontsize()),
      place[0] - line.get_window_extent().width / 2,
    )
    so_far: list[str] = []
    for colour, run in itertools.groupby(words, lambda x: x[1]):
      so_far.append(" ".join(word for word, _ in run))
      line.set_text(escaped(" ".join(so_far)))  # It measures where this run ends.
      text = self.text(so_far[-1], place, size, room, color=colour, va="baseline")
      middle = line.get_window_extent().width - text.get_window_extent().width / 2
      text.set_position((left + middle, place[1] + _BASELINE * size))
    line.remove()

  def boxes(self, shown: _Shown, scale: float, frame: Size) -> None:
    """Draws the objects' boxes, each labelled near its top-left corner."""
    from matplotlib.patches import Rectangle

    taken: list[np.ndarray] = []  # Each tag's centre, half width and half height.
    for item, name, colour in zip(
      shown.objects, shown.names, shown.colours, strict=True
    ):
      if item["box"] is None:
        continue
      corner, far = scale * np.reshape(item["box"], (2, 2))
      self.axes.add_patch(Rectangle(corner, *far - corner, fill=False, ec=colour, lw=3))
      tag = self.text(name, (0, 0), 17, _WIDEST_LABEL, color="white")
      half = np.array([tag.get_window_extent().width / 2 + 5, 14])
      above = corner + half * (1, -1)
      steps = np.array([*itertools.product(range(-8, 9), repeat=2)]) * (70, 28)
      steps = steps[np.argsort(np.hypot(*steps.T) + (steps < 0).sum(1), kind="stable")]
      places = np.clip(above + steps, half, np.maximum(half, frame - half))
      is_free = (
        all((abs(place - x[:2]) >= half + x[2:]).any() for x in taken)
        for place in places
      )
      place = next(itertools.compress(places, is_free), places[0])
      tag.set_position(place)
      inner = half - 2
      self.axes.add_patch(
        Rectangle(place - inner, *2 * inner, fc=colour, lw=0, zorder=2)
      )
      taken.append(np.append(place, half))

  def graph(
    self, shown: _Shown, places: np.ndarray, edges: list[tuple[int, int]]
  ) -> None:
    """Draws the object and predicate nodes at `places`, and the edges between them."""
    from matplotlib.patches import FancyArrowPatch

    nodes = []
    for item, name, colour, (x, y) in zip(
      shown.objects, shown.names, shown.colours, places, strict=False
    ):
      attributes = ", ".join(item.get("attributes", ())[:2])
      name_y = y - 11 if attributes else y
      lines = [self.text(name, (x, name_y), 20, _WIDEST_LABEL, color="white")]
      if attributes:
        style = dict(color="white", style="italic")
        lines.append(self.text(attributes, (x, y + 14), 15, _WIDEST_LABEL, **style))
      nodes.append(self._outline(lines, colour, colour))
    for (_, name, _), (x, y) in zip(shown.triples, places[len(nodes) :], strict=True):
      text = self.text(name, (x, y), 17, _WIDEST_LABEL - 16)
      nodes.append(self._outline([text], "#f1f3f5", _GREY))
    for a, b in edges:
      arrow = FancyArrowPatch(
        places[a],
        places[b],
        patchA=nodes[a],
        patchB=nodes[b],
        arrowstyle="-|>" if b < len(shown.objects) else "-",
        mutation_scale=20,
        color=_GREY,
        linewidth=1.8,
      )
      self.axes.add_patch(arrow)

  def _outline(self, lines: list[Text], fill: str, edge: str) -> Patch:
    """Draws a rounded box around lines of text."""
    from matplotlib.patches import FancyBboxPatch
    from matplotlib.transforms import Bbox

    extent = Bbox.union([text.get_window_extent() for text in lines])
    corners = np.sort(self.axes.transData.inverted().transform(extent.get_points()), 0)
    width, height = corners[1] - corners[0]
    patch = FancyBboxPatch(corners[0], width, height, "round,pad=7", fc=fill, ec=edge)
    patch.set_zorder(2)
    return self.axes.add_patch(patch)


def _lay_out(nodes: int, edges: Sequence[tuple[int, int]]) -> np.ndarray:
  """Places nodes on a grid by simulated annealing. Returns their [column, row]."""
  lengths, passes, crosses = _tables()
  starts, ends = np.array(edges, int).reshape(-1, 2).T
  off_centre = _OFF_CENTRE * np.square(_CELLS - _CELLS.mean(axis=0)).sum(axis=1)

  def cost(places: np.ndarray) -> float:
    used = places[:nodes]
    lines = places[starts] * len(_CELLS) + places[ends]
    blocked = _THROUGH_NODE * passes[lines[:, None], used].sum()
    crossed = _CROSSING / 2 * crosses[lines[:, None], lines].sum()
    return lengths[lines].sum() + blocked + crossed + off_centre[used].sum()

  rng = np.random.default_rng(0)
  places = rng.permutation(len(_CELLS))
  current = cost(places)
  for heat in np.geomspace(4, 0.02, _STEPS_PER_NODE * nodes):
    swap = np.array([rng.integers(nodes), rng.integers(len(_CELLS))])
    places[swap] = places[swap[::-1]]
    if (new := cost(places)) < current - heat * math.log(1 - rng.random()):
      current = new
    else:
      places[swap] = places[swap[::-1]]
  return _CELLS[places[:nodes]]


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Precomputes layout costs for all L possible edges between two grid cells.

  Returns each edge's cost [L], whether it passes through a cell [L, cells], and whether
  it crosses another edge [L, L].
  """
  a, b = np.repeat(_CELLS, len(_CELLS), axis=0), np.tile(_CELLS, (len(_CELLS), 1))
  step = b - a
  squared = np.square(step).sum(axis=1)
  x, y = np.moveaxis(_CELLS - a[:, None], -1, 0)  # cell offsets from each edge's start
  along = (x * step[:, :1] + y * step[:, 1:]) / np.maximum(squared, 1)[:, None]
  side = x * step[:, 1:] - y * step[:, :1]
  passes = (along > 0) & (along < 1) & (side**2 < 0.22 * squared[:, None])
  separates = (side[:, :, None] * side[:, None, :] < 0).reshape(len(a), -1)
  return squared + 0.3 * (step[:, 0] < 0), passes, separates & separates.T
