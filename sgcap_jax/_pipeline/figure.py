"""Draws one image of a run, with each word's attention, as in Li and Jiang 2019."""

import io
import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from sgcap_jax._pipeline.captioning import attention
from sgcap_jax._pipeline.captioning.evaluate import Evaluation
from sgcap_jax._pipeline.photos import descriptions, drawing
from sgcap_jax._pipeline.photos.canvas import Canvas
from sgcap_jax.data._records import Graph, Record

_WIDTH, _MARGIN, _GUTTER, _LINE = 1280, 16, 240, 24  # All sizes are in pixels.
_TILE, _GAP, _WORDS_IN_A_ROW = 120, 8, 8
_MOST_WORDS, _MOST_ITEMS, _MOST_REFERENCE_LINES = 48, 6, 24
_REFERENCE_LETTERS = 100
_DIM, _GREY, _GREEN = 0.3, "#6c757d", "#2b8a3e"
_NO_PHOTO = Image.new("RGB", (640, 480), "#ced4da")


class _NotebookFigure(Figure):
  """A figure that shows in a notebook even if pyplot has never been used there."""

  def _repr_png_(self) -> bytes:
    self.savefig(file := io.BytesIO(), format="png", dpi=72)
    return file.getvalue()


def show(evaluation: Evaluation, split: str, row: int, caption: str) -> Figure:
  """Draws the image in `row` of a split, with the model's `caption` of it."""
  model, example = evaluation.model, evaluation.prepared.splits[split][row]
  words = model.vocabulary.tokenizer.split(caption)[: model.settings.decode.max_length]
  (seen,) = attention.by_word(evaluation, split, np.array([row]), [words])
  (photo,) = attention.photographs(evaluation.assembly, [example], 2 * _WIDTH // 3)
  photo, graph = photo or _NO_PHOTO, example.graph or Graph.empty()
  has_boxes = any(item["box"] for item in seen["objects"])
  described: Record = {
    **descriptions.printed(graph, photo.size, has_boxes),
    "caption": model.spelled(caption),
    "grounding": descriptions.grounded(caption, graph, model.folder.grounder()),
  }
  references = _reference_lines(example.captions)
  names, weights = _graph_attention(seen)
  tile = photo.copy()
  tile.thumbnail((2 * _TILE, 2 * _TILE))
  tile_height = tile.height * _TILE / max(tile.size) if seen["regions"] else 0
  block = round(_LINE * (len(names) + 2) + tile_height)
  shown = words[:_MOST_WORDS] if names or seen["regions"] else []
  below = _LINE * (len(references) + 2) + block * math.ceil(
    len(shown) / _WORDS_IN_A_ROW
  )
  with drawing.locked():
    canvas = drawing.compose(photo, described, None, _WIDTH, below, _NotebookFigure)
    top = canvas.height - below
    _label(canvas, "References", top)
    for line in references:
      canvas.text(line, (_GUTTER, top), 17, _WIDTH - _GUTTER - _MARGIN, ha="left")
      top += _LINE
    if len(shown) < len(words):
      note = f"The first {len(shown)} words" if shown else "No attention to show"
      _label(canvas, note, top)
    for position, word in enumerate(shown):
      line_number, column = divmod(position, _WORDS_IN_A_ROW)
      x, y = _GUTTER + column * (_TILE + _GAP), top + _LINE + line_number * block
      canvas.text(word, (x + _TILE / 2, y), 18, _TILE)
      if seen["regions"]:
        lit = _lit(tile, seen["regions"], seen["attention"]["regions"][position])
        _picture(canvas, lit, x, y + 0.7 * _LINE)
      cells_top = y + 1.4 * _LINE + tile_height
      _cells(canvas, weights[position] if names else (), x, cells_top)
      for number, name in enumerate(names if column == 0 else ()):
        _label(canvas, name, cells_top + number * _LINE)
  return canvas.figure


def _reference_lines(references: Sequence[str]) -> list[str]:
  lines = [
    line
    for text in references
    for line in textwrap.wrap(text, _REFERENCE_LETTERS, subsequent_indent="\u2026 ")
  ]
  if len(lines) > _MOST_REFERENCE_LINES:
    lines[_MOST_REFERENCE_LINES - 1 :] = ["\u2026"]
  return lines


def _graph_attention(seen: Record) -> tuple[list[str], np.ndarray]:
  """Returns the most attended triples or nodes, and each word's weights on them."""
  labels = [item["label"] for item in seen["objects"]]
  names = [f"{labels[s]} {name} {labels[o]}" for s, name, o in seen["relations"]]
  weights = np.array(seen["attention"].get("triples", []))
  if not weights.any():
    names, weights = labels + names, np.array(seen["attention"].get("nodes", []))
  if not weights.size:
    return [], weights
  strongest = np.sort(np.argsort(-weights.max(axis=0), kind="stable")[:_MOST_ITEMS])
  return [names[i] for i in strongest], weights[:, strongest]


def _lit(tile: Image.Image, regions: list[Record], weights: list[float]) -> np.ndarray:
  """Dims each region of a photograph by its weight, relative to the greatest."""
  light, strengths = np.zeros(tile.size[::-1]), np.divide(weights, max(*weights, 1e-9))
  for region, strength in zip(regions, strengths, strict=True):
    corners = np.round(region["box"] * np.tile(tile.size, 2)).astype(int)
    inside = light[corners[1] : corners[3], corners[0] : corners[2]]
    np.maximum(inside, strength, out=inside)
  light = _DIM + (1 - _DIM) * light
  return (np.asarray(tile) * light[..., None]).astype(np.uint8)


def _picture(canvas: Canvas, pixels: np.ndarray, left: float, top: float) -> None:
  height, width = np.array(pixels.shape[:2]) * _TILE / max(pixels.shape[:2])
  left += (_TILE - width) / 2
  extent = left, left + width, top + height, top
  canvas.axes.imshow(pixels, extent=extent, origin="upper", interpolation="none")


def _cells(canvas: Canvas, weights: Sequence[float], left: float, top: float) -> None:
  """Draws a column of one word's weights, each on a shade of green."""
  for number, weight in enumerate(weights):
    y = top + number * _LINE
    shade = Rectangle((left, y - _LINE / 2), _TILE, _LINE - 2, lw=0, fc=_GREEN)
    shade.set_alpha(0.04 + 0.8 * min(weight, 1))
    canvas.axes.add_patch(shade)
    canvas.text(f"{weight:.2f}", (left + _TILE / 2, y), 14, _TILE)


def _label(canvas: Canvas, text: str, y: float) -> None:
  place, room = (_GUTTER - _MARGIN, y), _GUTTER - 2 * _MARGIN
  canvas.text(text, place, 15, room, ha="right", color=_GREY)
