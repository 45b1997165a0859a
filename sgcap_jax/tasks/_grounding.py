"""Makes a scene graph from an open-vocabulary detector's boxes, as captions taught.

Each network is trained several times, without one fold of the images each time, and its
parameters have a leading axis F of folds. `shares` [F] weighs their answers: a training
image hears only the network that never saw it, and a new photograph hears all.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.models._naming import Attributes, Mentions, RelatedByLabels, box_evidence
from sgcap_jax.structs import Detected, Totals
from sgcap_jax.tasks._parsing import Objects, Parsing, all_pairs
from sgcap_jax.tasks._predicates import Predicates
from sgcap_jax.vision import OwlBoxes

MOST_OBJECTS = 12
_NAME_MARGIN = 2.0  # A box's name is within this many logits of the detector's best.
_SYNONYM_MARGIN = 1.0
_MENTION_WEIGHT, _LEAST_EVIDENCE = 0.6, -4.6
# A box repeats a better one above the first IoU. If one name fits both, it does so
# above the second, or if the third share of either box lies in the other.
_SAME_BOX, _SAME_OBJECT, _NESTED = 0.7, 0.35, 0.6
_TRIPLE_CALIBRATION = 2.9, 1.33, 4.0  # docs/graphs.md says how these were fitted.


class Tables(NamedTuple):
  """What the Q nouns and A attributes of the training captions are like."""

  queries: Array  # [Q, D] the nouns' text embeddings
  priors: Array  # [Q] the log share of captions that have each noun
  is_countable: Array  # [Q] whether captions ever have it in the plural
  attribute_queries: Array  # [A, D]
  attribute_priors: Array  # [A] the log share of nouns that have each attribute
  embedding_mean: Array  # [D] of the boxes
  whole_mean: Array  # [W] of the backbone's vectors for whole images
  whole_deviation: Array  # [W]
  calibration: Array  # [9] the weights in `_scores`


class Seen(NamedTuple):
  """What the vision networks saw in one image."""

  boxes: OwlBoxes
  whole: Array  # [W] the backbone's vector for the whole image


class Found(NamedTuple):
  """The N objects of one image, best first. Their labels count from 1."""

  objects: Objects
  embeddings: Array  # [N, D] standardised
  logits: Array  # [N, Q] the detector's, for every noun


class Triples(NamedTuple):
  """The likeliest triple of each of the E ordered pairs of one image's objects."""

  pairs: Array  # [E, 2]
  predicates: Array  # [E] counted from 0
  scores: Array  # [E]; 0 for padding


def noun_evidence(queries: Array, boxes: OwlBoxes) -> tuple[Array, Array]:
  """Returns the [Q, 5] evidence of each noun's best box, and those boxes' mean [D]."""
  logits = boxes.logits(queries)
  best = logits.argmax(axis=0)
  evidence = box_evidence(boxes.boxes, logits)[best, jnp.arange(len(queries))]
  return evidence, boxes.embeddings[best].mean(axis=0)


def _scores(
  tables: Tables, names: Array, logits: Array, mentions: Array, areas: Array
) -> Array:
  """Estimates the probability that each of K boxes is true, and has a true name.

  `logits` are the detector's [K, Q], and `mentions` the [K] log-probabilities that a
  caption has each box's name. Where both are low, the weights were not fitted, and the
  score is 0.
  """
  rows = jnp.arange(len(names))
  named = logits[rows, names]
  terms = jnp.broadcast_arrays(
    1.0,
    named,
    mentions,
    jnp.log(areas),
    named - jnp.where(names[:, None] == names, named, -jnp.inf).max(axis=1),
    jax.nn.log_softmax(logits)[rows, names],  # It is low if many nouns fit the box.
    jnp.log(logits.shape[1]),  # This offsets the softmax, which falls as Q grows.
    tables.priors[names],
    named.max(),  # In a faint photograph, a faint box counts for more.
  )
  is_plausible = named + _MENTION_WEIGHT * mentions > _LEAST_EVIDENCE
  scores = jax.nn.sigmoid(tables.calibration @ jnp.stack(terms))
  return jnp.where(is_plausible, scores, 0)


def _mean_over_folds(
  function: Callable[[Params], PyTree], params: Params, shares: Array
) -> Array:
  return jnp.tensordot(shares, jax.vmap(function)(params), 1)


def _standardised(tables: Tables, whole: Array) -> Array:
  return (whole - tables.whole_mean) / tables.whole_deviation


def _mention_logits(
  params: Params, tables: Tables, evidence: Array, whole: Array, **options: PyTree
) -> Array:
  context = _standardised(tables, whole)
  variables = {"params": params}
  return jnp.asarray(
    Mentions().apply(variables, evidence, context, tables.priors, **options)
  )


def find_objects(
  params: Params, tables: Tables, seen: Seen, shares: Array, threshold: float
) -> Found:
  """Names each box, drops those that repeat a better one, and keeps the sure ones.

  `params` are those of `Mentions`.
  """
  boxes = seen.boxes
  logits = boxes.logits(tables.queries)  # [K, Q]
  inputs = tables, box_evidence(boxes.boxes, logits), seen.whole
  mentions = _mean_over_folds(lambda x: _mention_logits(x, *inputs), params, shares)
  mentions = jax.nn.log_sigmoid(mentions)
  fits = logits >= logits.max(axis=1, keepdims=True) - _NAME_MARGIN
  rows, names = jnp.arange(len(logits)), jnp.where(fits, mentions, -jnp.inf).argmax(1)
  named, mentions = logits[rows, names], mentions[rows, names]
  areas = _boxes.area(boxes.boxes)
  scores = _scores(tables, names, logits, mentions, areas)

  def repeats(best: Array) -> Array:
    overlap = _boxes.iou(boxes.boxes, boxes.boxes[best])
    shared = _boxes.intersection(boxes.boxes, boxes.boxes[best])
    is_nested = shared > _NESTED * jnp.minimum(areas, areas[best])
    is_alike = logits[:, names[best]] > named - _SYNONYM_MARGIN
    is_alike |= logits[best, names] > named[best] - _SYNONYM_MARGIN
    is_same_stuff = (names == names[best]) & ~tables.is_countable[names[best]]
    is_same_object = is_alike & (is_nested | (overlap > _SAME_OBJECT))
    return (overlap > _SAME_BOX) | is_same_object | is_same_stuff

  live = jnp.where((scores >= threshold) & (areas > 0), scores, -jnp.inf)
  kept, mask = _boxes.take_greedily(live, repeats, MOST_OBJECTS)
  objects = Objects(boxes.boxes[kept], names[kept] + 1, scores[kept], mask)
  embeddings = standardised_embeddings(tables, boxes.embeddings[kept])
  return Found(objects, embeddings, logits[kept])


def standardised_embeddings(tables: Tables, embeddings: Array) -> Array:
  """Centres [N, D] unit vectors, and scales them to about unit variance."""
  return (embeddings - tables.embedding_mean) * embeddings.shape[1] ** 0.5


def as_detected(boxes: Array, embeddings: Array, mask: Array) -> Detected:
  """Presents the objects that were found as the features that a parser reads."""
  return Detected(boxes, embeddings, jnp.where(mask, 0.0, -1e4))


def relation_parsing(nouns: int, predicates: int) -> Parsing:
  """Builds the parser that relates the objects. The counts exclude "none"."""
  model = RelatedByLabels(nouns + 1, predicates + 1)
  return Parsing(model, max_objects=MOST_OBJECTS)


def relate(parsing: Parsing, params: Params, found: Found, shares: Array) -> Array:
  """Returns each pair's [E, 1 + P] probabilities of "none" and of each predicate."""
  objects = found.objects
  features = as_detected(objects.boxes, found.embeddings, objects.mask)

  def probabilities(params: Params) -> Array:
    return jax.nn.softmax(parsing.parse(params, features, objects).predicate_logits)

  return _mean_over_folds(probabilities, params, shares)


def likeliest_triples(
  predicates: Predicates, objects: Objects, probabilities: Array
) -> Triples:
  """Gives each pair of `relate` a predicate, and estimates the chance that it is true.

  The estimate is logistic in the logarithms of the predicate's probability, with all
  that imply it, and of the product of the two objects' scores.
  """
  pairs, mask = all_pairs(objects.mask)
  related = jnp.maximum(1 - probabilities[:, 0], 1e-6)
  if_related = probabilities[:, 1:] / related[:, None]
  chosen, chances = predicates.choose(
    predicates.chances(if_related, *objects.boxes[pairs.T])
  )
  bias, predicate_weight, ends_weight = _TRIPLE_CALIBRATION
  logits = bias + predicate_weight * jnp.log(related * chances)
  logits += ends_weight * jnp.log(objects.scores[pairs].prod(axis=1))
  return Triples(pairs, chosen, jnp.where(mask, jax.nn.sigmoid(logits), 0))


def _attribute_inputs(
  tables: Tables, embeddings: Array, labels: Array, wholes: Array
) -> tuple[Array, ...]:
  context = _standardised(tables, wholes)
  return embeddings, labels, context, tables.attribute_queries, tables.attribute_priors


def describe(
  params: Params, tables: Tables, found: Found, whole: Array, shares: Array
) -> Array:
  """Returns the [N, A] probability that a caption gives each object each attribute."""
  inputs = _attribute_inputs(tables, found.embeddings, found.objects.labels, whole)
  model = Attributes(len(tables.priors) + 1)
  logits = _mean_over_folds(
    lambda x: model.apply({"params": x}, *inputs), params, shares
  )
  return jax.nn.sigmoid(logits)


@dataclasses.dataclass
class MentionTask:
  """Trains `Mentions` on each noun's best box, by binary cross-entropy.

  A batch is the [B, Q, 5] evidence, the [B, W] whole images and the [B, Q] shares.
  """

  constants: Tables

  def init(self, key: Array, batch: PyTree) -> Params:
    evidence, context, _ = batch
    return Mentions().init(key, evidence[0], context[0], self.constants.priors)[
      "params"
    ]

  def loss(
    self, params: Params, constants: Tables, batch: PyTree, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    evidence, context, shares = (x.astype(jnp.float32) for x in batch)
    logits = _mention_logits(
      params, constants, evidence, context, rngs={"dropout": key}
    )
    losses = optax.sigmoid_binary_cross_entropy(logits, shares)
    return {"loss": Totals(losses.sum(), jnp.int32(len(shares)))}


@dataclasses.dataclass
class AttributeTask:
  """Trains `Attributes` on the objects that captions name, by binary cross-entropy.

  A batch is the [B, D] embeddings, the [B] labels, the [B, W] whole images and the
  [B, A] shares.
  """

  constants: Tables

  def init(self, key: Array, batch: PyTree) -> Params:
    tables = self.constants
    inputs = _attribute_inputs(tables, *batch[:3])
    return Attributes(len(tables.priors) + 1).init(key, *inputs)["params"]

  def loss(
    self, params: Params, constants: Tables, batch: PyTree, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    inputs, shares = _attribute_inputs(constants, *batch[:3]), batch[3]
    model = Attributes(len(constants.priors) + 1)
    logits: PyTree = model.apply({"params": params}, *inputs, rngs={"dropout": key})
    losses = optax.sigmoid_binary_cross_entropy(logits, shares)
    return {"loss": Totals(losses.sum(), jnp.int32(len(shares)))}
