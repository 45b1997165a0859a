"""Draws text, labelled boxes and a graph's nodes with Matplotlib, in pixels."""

from __future__ import annotations

import io
import itertools
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from sgcap_jax._pipeline.photos.descriptions import (
  Entries,
  Size,
)
from sgcap_jax._runtime.terminal import escaped

if TYPE_CHECKING:
  from matplotlib.figure import Figure
  from matplotlib.patches import Patch
  from matplotlib.text import Text

_WIDEST_LABEL = 126
_BASELINE = 0.27  # A text's baseline lies this share of its size below its middle.
INK, _GREY = "#212529", "#6c757d"
# Matplotlib ships the first font. The others, if installed, add other scripts.
_FONTS = (
  *("DejaVu Sans", "Noto Sans CJK JP", "Hiragino Sans GB", "Microsoft YaHei"),
  *("Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS"),
)


class Shown(NamedTuple):
  """The part of a graph that is drawn. Its triples hold indices into `objects`."""

  objects: Entries
  names: list[str]
  colours: list[str]
  triples: list[tuple[int, str, int]]
  phrases: list[tuple[str, str]]  # the caption's grounded phrases, with their colours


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
    plain = dict(color=INK, ha="center", va="center", parse_math=False, usetex=False)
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
    if all(colour == INK for _, colour in words):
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

  def boxes(self, shown: Shown, scale: float, frame: Size) -> None:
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
    self, shown: Shown, places: np.ndarray, edges: list[tuple[int, int]]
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
