"""Places a graph's nodes on a grid, with short edges that seldom cross."""

import functools
import math
from collections.abc import Sequence

import numpy as np

_COLUMNS, _ROWS = 5, 5
_CELLS = np.array([(x, y) for y in range(_ROWS) for x in range(_COLUMNS)], float)
_STEPS_PER_NODE = 400
# A layout costs the squared lengths of its edges, plus these penalties.
_CROSSING, _THROUGH_NODE, _OFF_CENTRE = 4.0, 12.0, 0.05


def lay_out(nodes: int, edges: Sequence[tuple[int, int]]) -> np.ndarray:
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
  cells = _CELLS[places[:nodes]]
  return cells - cells.min(axis=0, initial=_COLUMNS)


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
