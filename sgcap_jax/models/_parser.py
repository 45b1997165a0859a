"""The base class of scene-graph parsers, and the layers that they share."""

from collections.abc import Collection, Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._errors import check_choice
from sgcap_jax._pytrees import Params
from sgcap_jax.models._layers import Dropout
from sgcap_jax.structs import Candidates, Detected, Parse, SceneGraph

INPUTS = ("pixels", "labels", "geometry")
_IOU_GAIN = 12.0  # A tenth more IoU outweighs a logit more of a detector's confidence.


class Parser(nn.Module):
  """The base class of scene-graph parsers, which map `Candidates` to a `Parse`.

  A parser is written for one image. Padding must change no result.

  Attributes:
    num_classes: object classes, with the background.
    num_predicates: predicates, with "none".
  """

  num_classes: int
  num_predicates: int

  @property
  def reads_pixels(self) -> bool:
    """Whether the parser gets a feature map, and predicts classes and box deltas."""
    return True

  @property
  def learns_from_labels(self) -> bool:
    """Whether the parser reads labels. If so, training hides some of them."""
    return False

  def __call__(self, candidates: Candidates) -> Parse:
    """Classifies the [E] pairs and, if it reads pixels, the [N] boxes."""
    raise NotImplementedError

  @nn.nowrap
  def initial_params(
    self, params: Params, graphs: Iterable[SceneGraph], fc_layers: Params
  ) -> Params:
    """Initialises parameters from the training graphs or VGG-16's fc6 and fc7."""
    return params


def input_names(inputs: str, known: Collection[str] = INPUTS) -> set[str]:
  """Splits a parser's `inputs` at its commas, and checks each name."""
  names = {name.strip() for name in inputs.split(",")}
  for name in sorted(names):
    check_choice("One of the parser's inputs", name, known)
  return names


def one_hot_ends(candidates: Candidates) -> tuple[Array, Array]:
  """Returns [E, N] one-hot subjects and objects; all zero for padding."""
  one_hot = jax.nn.one_hot(candidates.pairs.T, len(candidates.boxes))
  subjects, objects = one_hot * candidates.pair_mask[:, None]
  return subjects, objects


def roi_bins(
  candidates: Candidates, boxes: Array, size: int, samples: int = 2
) -> Array:
  """Pools [R, size, size, D] bins from the image's feature map, by RoIAlign.

  From a detector, each box has one bin: the embedding of the box that it matches.
  """
  features = candidates.features
  assert features is not None
  if isinstance(features, Detected):
    return (matches(features, boxes) @ features.embeddings)[:, None, None]
  return _boxes.roi_align(features, boxes, size, samples)


def matches(detected: Detected, boxes: Array) -> Array:
  """Matches [R, 4] boxes to a detector's, by [R, K] weights that sum to 1."""
  overlap = _boxes.iou(boxes[:, None], detected.boxes)
  return nn.softmax(_IOU_GAIN * overlap + detected.objectness)


class BoxFeatures(nn.Module):
  """Computes the [R, width] features of [R, 4] boxes, by RoIAlign, fc6 and fc7."""

  pool_size: int
  width: int
  dropout: float

  @nn.compact
  def __call__(self, candidates: Candidates, boxes: Array) -> Array:
    x = roi_bins(candidates, boxes, self.pool_size).reshape(len(boxes), -1)
    for name in ("fc6", "fc7"):
      x = Dropout(self.dropout)(nn.relu(nn.Dense(self.width, name=name)(x)))
    return x


def class_logits(x: Array, classes: int, candidates: Candidates) -> Array:
  """Maps [N, H] objects to [N, classes] logits, or corrects a detector's by them."""
  if not isinstance(detected := candidates.features, Detected):
    return nn.Dense(classes, name="classes")(x)
  assert detected.class_logits is not None
  logits = matches(detected, candidates.boxes) @ detected.class_logits
  correction = nn.Dense(classes, kernel_init=nn.initializers.zeros, name="classes")(x)
  return jnp.pad(logits, [(0, 0), (1, 0)]) + correction / 2  # The background is first.


def box_deltas(x: Array, classes: int) -> Array:
  """Maps [N, H] objects to [N, classes, 4] box deltas, which start at zero."""
  head = nn.Dense(4 * classes, kernel_init=nn.initializers.zeros, name="deltas")
  return head(x).reshape(len(x), classes, 4)


def fill_labels(labels: Array, logits: Array) -> Array:
  """Replaces each unknown label, 0, by the likeliest class but the background."""
  return jnp.where(labels > 0, labels, logits[:, 1:].argmax(axis=1) + 1)


def box_geometry(boxes: Array) -> Array:
  """Describes [N, 4] boxes by 8 features of about unit size: corners, centre, sides."""
  centres, sides = _boxes.centres_and_sides(boxes)
  return jnp.concatenate([4 * boxes - 2, 4 * centres - 2, jnp.log(sides) + 1.5], -1)


def pair_geometry(subjects: Array, objects: Array) -> Array:
  """Describes E pairs of boxes by 35 features: each box, deltas, gaps and overlaps."""
  shared = _boxes.intersection(subjects, objects)
  _, span = _boxes.centres_and_sides(_boxes.union(subjects, objects))
  areas = [_boxes.centres_and_sides(box)[1].prod(-1) for box in (subjects, objects)]
  overlaps = [_boxes.iou(subjects, objects), *(shared / area for area in areas)]
  parts = [
    box_geometry(subjects),
    box_geometry(objects),
    jnp.arcsinh(_boxes.encode(subjects, objects)),
    jnp.arcsinh(_boxes.encode(objects, subjects)),
    2 * (subjects - objects) / jnp.tile(span, 2),
    2 * (subjects - jnp.roll(objects, 2, axis=-1)) / jnp.tile(span, 2),
    3 * jnp.stack(overlaps, axis=-1) - 1,
  ]
  return jnp.concatenate(parts, axis=-1)
