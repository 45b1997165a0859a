"""Operations on boxes: IoU, regression deltas, NMS and RoIAlign.

A box is (left, top, right, bottom) in continuous coordinates, so width = right - left.
"""

import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Boxes: TypeAlias = Array | np.ndarray  # [..., 4]
SomeBoxes = TypeVar("SomeBoxes", bound=Boxes)

WHOLE = np.array([[0, 0, 1, 1]], np.float32)
_TINY = 1e-4  # the minimum width or height of a box, as a fraction of the image
_MAX_LOG_GROWTH = math.log(1000 / 16)
_ROI_CHUNK = 512  # RoIAlign pools at most this many boxes at once, to bound memory.


def union(a: Array, b: Array) -> Array:
  """Returns the smallest [..., 4] boxes that hold both `a` and `b`."""
  low, high = jnp.minimum(a, b), jnp.maximum(a, b)
  return jnp.concatenate([low[..., :2], high[..., 2:]], axis=-1)


def area(boxes: SomeBoxes) -> SomeBoxes:
  """Returns the areas of [..., 4] boxes, as a NumPy array if the boxes are one."""
  areas = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
  return cast(SomeBoxes, areas)


def intersection(a: Boxes, b: Boxes) -> Array:
  """Returns the areas in which the [..., 4] boxes `a` and `b` overlap."""
  sides = jnp.minimum(a[..., 2:], b[..., 2:]) - jnp.maximum(a[..., :2], b[..., :2])
  return jnp.maximum(sides, 0).prod(axis=-1)


def iou(a: Boxes, b: Boxes) -> Array:
  """Computes the intersection over union of boxes. Identical boxes always give 1.

  Args:
    a: [..., 4] boxes.
    b: [..., 4] boxes that broadcast against `a`.

  Returns:
    [...] ratios. For all pairs of [N, 4] and [M, 4] boxes, use `iou(a[:, None], b)`.
  """
  shared = intersection(a, b)
  ratio = shared / jnp.maximum(area(a) + area(b) - shared, _TINY**4)
  return jnp.where((a == b).all(axis=-1), 1, ratio)


def centres_and_sides(boxes: Boxes) -> tuple[Boxes, Array]:
  """Returns [..., 2] centres (x, y) and sides (w, h). No side is zero."""
  low, high = boxes[..., :2], boxes[..., 2:]
  return (low + high) / 2, jnp.maximum(high - low, _TINY)


def from_centres(centres: Boxes, sides: Array) -> Array:
  return jnp.concatenate([centres - sides / 2, centres + sides / 2], axis=-1)


def encode(boxes: Boxes, anchors: Boxes) -> Array:
  """Returns the deltas ((x - x_a) / w_a, (y - y_a) / h_a, ln(w / w_a), ln(h / h_a))."""
  centres, sides = centres_and_sides(boxes)
  origins, units = centres_and_sides(anchors)
  return jnp.concatenate([(centres - origins) / units, jnp.log(sides / units)], -1)


def decode(deltas: Array, anchors: Boxes) -> Array:
  """Applies box regression `deltas` to `anchors`, and clips the results to [0, 1]."""
  origins, units = centres_and_sides(anchors)
  growth = jnp.exp(jnp.minimum(deltas[..., 2:], _MAX_LOG_GROWTH))
  return from_centres(origins + deltas[..., :2] * units, growth * units).clip(0, 1)


def nms(
  boxes: Array, scores: Array, threshold: float, count: int, groups: Array | None = None
) -> tuple[Array, Array]:
  """Applies greedy non-maximum suppression (NMS), with outputs of a fixed size.

  Args:
    boxes: [N, 4].
    scores: [N]; minus infinity for padding.
    threshold: a box is suppressed if its IoU with a better, kept box exceeds this.
    count: the maximum number of boxes to keep; static under `jax.jit`.
    groups: [N]; if given, only boxes of one group suppress each other.

  Returns:
    [count] indices into `boxes`, best first, and a mask that is true on the real ones.

  Example:
    boxes = jnp.array([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.6], [0.5, 0.5, 1, 1]])
    kept, mask = vision.nms(boxes, jnp.array([0.8, 0.9, 0.3]), threshold=0.5, count=3)
    assert kept[mask].tolist() == [1, 2]
  """
  boxes, groups = jax.tree.map(jnp.asarray, (boxes, groups))

  def suppressed_by(best: Array) -> Array:
    overlaps = iou(boxes, boxes[best]) > threshold
    return overlaps if groups is None else overlaps & (groups == groups[best])

  return take_greedily(scores, suppressed_by, count)


def take_greedily(
  scores: Array, suppressed_by: Callable[[Array], Array], count: int
) -> tuple[Array, Array]:
  """Runs greedy NMS, where `suppressed_by(i)` masks the items that item i removes."""

  def take(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
    best = left.argmax()
    rest = jnp.where(suppressed_by(best), -jnp.inf, left).at[best].set(-jnp.inf)
    return rest, (best, left[best] > -jnp.inf)

  return jax.lax.scan(take, scores, length=count)[1]


def grid(rows: int, columns: int) -> np.ndarray:
  """Returns [rows * columns, 4] boxes that tile the unit square, row by row."""
  top, left = np.mgrid[:rows, :columns].reshape(2, -1)
  cells = [left / columns, top / rows, (left + 1) / columns, (top + 1) / rows]
  return np.stack(cells, axis=-1).astype(np.float32)


def roi_align(features: Array, boxes: Boxes, size: int, samples: int = 2) -> Array:
  """Resamples each box of a feature map to a square, by RoIAlign (He et al. 2017).

  Bilinear sampling is separable, so this is two matmuls and no gather. It equals
  torchvision's `roi_align` with `aligned=True` and `sampling_ratio=samples`.

  Args:
    features: [H, W, C] the feature map of one image.
    boxes: [R, 4] as fractions of the image.
    size: bins along each side.
    samples: a bin is the mean of this many points along each side.

  Returns:
    [R, size, size, C] bins.

  Example:
    features = jnp.ones((14, 14, 8))
    bins = vision.roi_align(features, jnp.array([[0.1, 0.2, 0.6, 0.9]]), size=7)
    assert bins.shape == (1, 7, 7, 8)
  """
  if len(boxes) > _ROI_CHUNK:

    def align_one(box: Array) -> Array:
      return roi_align(features, box[None], size, samples)[0]

    return jax.lax.map(align_one, jnp.asarray(boxes), batch_size=_ROI_CHUNK)
  steps = (jnp.arange(size * samples) + 0.5) / (size * samples)

  def weights(start: Array, end: Array, cells: int) -> Array:
    points = (start[:, None] + steps * (end - start)[:, None]) * cells - 0.5
    distances = jnp.abs(points.clip(0, cells - 1)[..., None] - jnp.arange(cells))
    shares = jnp.maximum(1 - distances, 0).reshape(-1, size, samples, cells)
    return shares.mean(axis=2).astype(features.dtype)

  left, top, right, bottom = jnp.asarray(boxes).T
  rows = jnp.einsum("rph,hwc->rpwc", weights(top, bottom, len(features)), features)
  # Each row of bins gets its own weights, since `rows` is too large to transpose.
  columns = weights(left, right, features.shape[1])[:, None].repeat(size, axis=1)
  return columns @ rows
