"""The networks that learn to name, describe and relate a detector's boxes."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import PyTree
from sgcap_jax.models._layers import Dropout
from sgcap_jax.models._message_passing import MessagePassing
from sgcap_jax.models._parser import Parser
from sgcap_jax.structs import Candidates, Detected, Parse

# The first weights of `box_evidence`. With little data, they stay near these values.
_FIRST_WEIGHTS = (0.85, 0.0, 0.65, 0.35, 0.0)
_TYPICAL_LOGIT = -2.0  # what OWL-ViT gives an object that it is fairly sure of


def box_evidence(boxes: Array, logits: Array) -> Array:
  """Describes how well [K, 4] boxes fit Q nouns, given a detector's [K, Q] logits.

  Returns:
    [K, Q, 5]: the logit; how far it is above a typical one; how far it is below that of
    the box's best noun; and the logarithm of the box's area, and its square.
  """
  excess = logits - _TYPICAL_LOGIT
  size = jnp.log(_boxes.area(boxes) + 1e-3)[:, None] / 2 + 1
  parts = excess, nn.relu(excess), logits - logits.max(1, keepdims=True), size, size**2
  return jnp.stack(jnp.broadcast_arrays(*parts), axis=-1)


class Mentions(nn.Module):
  """Predicts whether a caption would call a box by each noun.

    logit_kn = (w + w_n)' x_kn + g prior_n + b + b_n + MLP(context)_n

  x_kn is the `box_evidence`, and prior_n the log share of captions that have the noun.
  So it learns that people write "dog" where the detector is as sure of "animal", and
  that a faint "grass" is worth a mention in a picture of a zebra.

  Attributes:
    hidden: the width of the MLP.
    dropout: the rate on the context and in the MLP.
  """

  hidden: int = 256
  dropout: float = 0.3

  @nn.compact
  def __call__(self, evidence: Array, context: Array, priors: Array) -> Array:
    """Maps [..., Q, 5] evidence, the image's [D] context and [Q] priors to [..., Q]."""
    nouns, zeros = len(priors), nn.initializers.zeros
    shared = self.param("w", lambda _: jnp.array([*_FIRST_WEIGHTS, 0.5, 0.5]))
    by_noun = self.param("w_n", zeros, (nouns, evidence.shape[-1] + 1))
    logits = (evidence * (shared[:-2] + by_noun[:, :-1])).sum(axis=-1)
    logits += shared[-2] * priors + shared[-1] + by_noun[:, -1]
    x = nn.relu(nn.Dense(self.hidden, name="context")(Dropout(self.dropout)(context)))
    head = nn.Dense(nouns, use_bias=False, kernel_init=zeros, name="nouns")
    return logits + head(Dropout(self.dropout)(x)) / 4


class AnnotatedNames(nn.Module):
  """Predicts whether annotators would draw a box, and call it by each class.

    logit_kc = (w + w_c)' x_kc + b + b_c + (S softmax(l_k))_c + (W e_k)_c / 20

  x_kc is the `box_evidence`, l_k the detector's logits and e_k the box's embedding. S
  learns that what the detector calls "person" is often annotated as "man".
  """

  @nn.compact
  def __call__(self, detected: Detected) -> Array:
    """Corrects the detector's [K, C] logits."""
    logits, zeros = detected.class_logits, nn.initializers.zeros
    assert logits is not None
    classes, evidence = logits.shape[1], box_evidence(detected.boxes, logits)
    shared = self.param("w", lambda _: jnp.array([*_FIRST_WEIGHTS, -2.0]))
    sizes, biases = self.param("w_c", zeros, 2 * classes).reshape(2, classes)
    x = jnp.hstack([nn.softmax(logits), detected.embeddings / 20])
    learned = nn.Dense(classes, use_bias=False, kernel_init=zeros, name="S_W")(x)
    return (
      evidence @ shared[:-1] + shared[-1] + sizes * evidence[..., 3] + biases + learned
    )


class Attributes(nn.Module):
  """Predicts whether a caption that names an object would give it each attribute.

    logit_a = prior_a + g <e, q_a> + W [l; relu(V e + U context + l)]

  e is the box's embedding, q_a the attribute's text embedding and l the noun's
  embedding. The term in q_a needs no training, so it serves where captions are few.

  Attributes:
    nouns: how many there are.
    hidden: the width of l.
    dropout: the rate on e, the context and the hidden layer.
  """

  nouns: int
  hidden: int = 128
  dropout: float = 0.3

  @nn.compact
  def __call__(
    self, embeddings: Array, nouns: Array, context: Array, queries: Array, priors: Array
  ) -> Array:
    """Maps [N, D] embeddings, [N] noun ids and the image's context to [N, A] logits."""
    gain, drop = (
      self.param("g", nn.initializers.constant(0.5), ()),
      Dropout(self.dropout),
    )
    small = nn.initializers.normal(0.3)
    named = nn.Embed(self.nouns, self.hidden, embedding_init=small, name="l")(nouns)
    x = nn.Dense(self.hidden, name="V")(drop(embeddings)) + named
    x += nn.Dense(self.hidden, use_bias=False, name="U")(drop(context)) / 2
    x = jnp.hstack([named, drop(nn.relu(x))])
    head = nn.Dense(len(priors), kernel_init=nn.initializers.zeros, name="W")
    return priors + gain * embeddings @ queries.T + head(x) / 2


class RelatedByLabels(Parser):
  """Adds to a `MessagePassing` parser what each label says of the predicate alone.

    logits_ij = MessagePassing_ij + S[l_i] + O[l_j]

  S and O start from counts. Captions relate most labels too seldom for the GRUs to
  learn that a door is not worn.

  Attributes:
    num_classes: object classes, with the background.
    num_predicates: predicates, with "none".
  """

  @property
  def reads_pixels(self) -> bool:
    return False  # It reads the objects' embeddings, but never names or moves a box.

  @nn.compact
  def __call__(self, candidates: Candidates) -> Parse:
    shape = 2, self.num_classes, self.num_predicates
    # The parameter is flat, because weight decay leaves vectors alone.
    odds = self.param("odds", nn.initializers.zeros, math.prod(shape)).reshape(shape)
    sizes: PyTree = dict(hidden=64, pool_size=1, fc_width=32, dropout=0.1)
    network = MessagePassing(
      *shape[1:],
      inputs="pixels,labels,geometry",
      pooling="gated_mean",
      classifies=False,
      name="network",
      **sizes,
    )
    subjects, objects = candidates.labels[candidates.pairs.T]
    logits = network(candidates).predicate_logits
    return Parse(logits + odds[0, subjects] + odds[1, objects])
