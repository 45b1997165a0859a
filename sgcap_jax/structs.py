"""The fixed-shape pytrees that pass between data, models, decoding and tasks.

Axis letters: B images, K captions of an image, T tokens, R regions, N objects,
E relations, A attributes of an object, D features, W word-vector width, L words of a
label, F forms of a word. Masks are true on real entries. Boxes are (left, top, right,
bottom) as fractions of the image.

Shapes are those of one image, which is what a model sees. In a `Batch` every array
has a leading B axis as well.
"""

import dataclasses

from flax import struct
from jax import Array

__all__ = [
  "Batch",
  "Candidates",
  "Detected",
  "GraphBatch",
  "Parse",
  "Regions",
  "SceneGraph",
  "Totals",
]


@struct.dataclass
class Regions:
  """An image's visual features: one vector for each region, and one for the whole."""

  features: Array  # [R, D]
  boxes: Array  # [R, 4]
  mask: Array  # [R]
  whole: Array  # [D] the feature of the whole image


@struct.dataclass
class SceneGraph:
  """An image's objects and the relations between them, best relation first.

  For a captioner, objects, attributes and predicates index one vocabulary of labels.
  Their word vectors are looked up on the device, so a model gets them although a batch
  may have None. `attributes` is None where no object has any. For a parser, `labels`
  and `predicates` index its classes and its predicates, each from 1.

  `names` has the last L = 2 words of each object's label, as F = 2 forms such as "dog"
  and "dogs". It is 0 for a word that the captions lack or an earlier object has.
  """

  labels: Array  # [N]
  boxes: Array  # [N, 4]
  object_mask: Array  # [N]
  pairs: Array  # [E, 2] the subject's and the object's position in `labels`
  predicates: Array  # [E]
  relation_mask: Array  # [E]
  label_vectors: Array | None = None  # [N, W]
  predicate_vectors: Array | None = None  # [E, W]
  attributes: Array | None = None  # [N, A] 0 for none
  attribute_vectors: Array | None = None  # [N, A, W]
  scores: Array | None = None  # [N + E] of the objects, then the relations; None for 1
  text: Array | None = None  # the tokens that describe it to a pretrained captioner
  names: Array | None = None  # [N, L, F] the objects' names in the captions' words

  def with_vectors(self, table: Array) -> "SceneGraph":
    """Returns a copy with its labels' word vectors, from a [labels, W] table."""
    return dataclasses.replace(
      self,
      label_vectors=table[self.labels],
      predicate_vectors=table[self.predicates],
      attribute_vectors=None if self.attributes is None else table[self.attributes],
    )


@struct.dataclass
class Batch:
  """Images with their captions. An input that the run does not use is None."""

  index: Array  # [B] each image's position in its split
  regions: Regions | None
  graph: SceneGraph | None
  captions: Array  # [B, K, T] words, then EOS unless cut short, then PAD
  # Each caption's focus is [3, L, F] from `data.FocusWords`, or a prompt's tokens.
  focus: Array | None = None  # [B, K, ...]
  graph_only: Array | None = None  # [B] true where the model is not shown the regions


@struct.dataclass
class GraphBatch:
  """Images with their annotated graphs, for a parser to learn.

  `pair_weights` scales the loss of each pair of objects, by (subject, object). A weight
  of 0 means that nothing is known of the pair: it is neither related nor "none".
  """

  index: Array  # [B] each image's position in its split
  pixels: Array | None  # [B, S, S, 3] bytes; None if the parser reads none
  graph: SceneGraph
  features: Array | None = None  # [B, rows, columns, D] cached maps, in place of pixels
  pair_weights: Array | None = None  # [B, N, N] float32; None for 1


@struct.dataclass
class Detected:
  """A detector's K boxes in an image, which a parser reads in place of a map."""

  boxes: Array  # [K, 4]
  embeddings: Array  # [K, D] of about unit variance
  objectness: Array  # [K] the logit that the box holds an object
  class_logits: Array | None = None  # [K, classes - 1] without the background


@struct.dataclass
class Candidates:
  """The boxes, and the ordered pairs of them, that a parser is asked about."""

  boxes: Array  # [N, 4]
  labels: Array  # [N] the class where it is given, else 0
  scores: Array  # [N] how sure the boxes' source is
  object_mask: Array  # [N]
  pairs: Array  # [E, 2] the subject's and the object's position
  pair_mask: Array  # [E]
  features: Array | Detected | None  # the backbone's [rows, columns, D] map, or boxes
  counted: SceneGraph | None = None  # in training, the true graph, for a prior to omit


@struct.dataclass
class Parse:
  """A parser's answer. A parser that reads no pixels gives the predicates alone."""

  predicate_logits: Array  # [E, predicates]; 0 is "none"
  class_logits: Array | None = None  # [N, classes]; 0 is the background
  deltas: Array | None = None  # [N, classes, 4] standardised corrections of the boxes


@struct.dataclass
class Totals:
  """A sum and its count, which are divided only once both cover the whole batch.

  So a mean does not depend on how a batch is split among devices or into microbatches.
  """

  total: Array  # []
  count: Array  # []
