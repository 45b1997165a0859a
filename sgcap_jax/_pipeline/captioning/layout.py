"""Lays a small graph out on a grid, a node to a cell, so that no labels overlap."""

import functools
import math
from collections.abc import Sequence

import numpy as np

COLUMNS, ROWS = 5, 5
_CELLS = np.array([(x, y) for y in range(ROWS) for x in range(COLUMNS)], float)
_STEPS_PER_NODE = 400
# A layout costs the squared lengths of its edges, plus these penalties.
_CROSSING, _THROUGH_NODE, _OFF_CENTRE = 4.0, 12.0, 0.05


def cells(nodes: int, edges: Sequence[tuple[int, int]]) -> np.ndarray:
  """Finds each node's [column, row] by seeded annealing. Edges tend to point right."""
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
  """Tabulates the L lines from any cell to any cell.

  Returns each line's cost [L], whether it passes through a cell [L, cells], and whether
  it crosses another line [L, L].
  """
  a, b = np.repeat(_CELLS, len(_CELLS), axis=0), np.tile(_CELLS, (len(_CELLS), 1))
  step = b - a
  squared = np.square(step).sum(axis=1)
  x, y = np.moveaxis(_CELLS - a[:, None], -1, 0)  # Each cell, from a line's start.
  along = (x * step[:, :1] + y * step[:, 1:]) / np.maximum(squared, 1)[:, None]
  side = x * step[:, 1:] - y * step[:, :1]
  passes = (along > 0) & (along < 1) & (side**2 < 0.22 * squared[:, None])
  separates = (side[:, :, None] * side[:, None, :] < 0).reshape(len(a), -1)
  return squared + 0.3 * (step[:, 0] < 0), passes, separates & separates.T
