"""Small models and random inputs."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from sgcap_jax import models
from sgcap_jax._text.vocabulary import BOS, EOS, NUM_SPECIAL
from sgcap_jax.structs import Regions, SceneGraph

WORDS, LABELS, HIDDEN = 11, 7, 6
_VECTORS = np.random.default_rng(7).normal(size=(LABELS, 5)).astype(np.float32)


def _hierarchical(variant, pooling="mean"):
  encoder = models.TripleEncoder(pooling, count=3)
  return models.HierarchicalCaptioner(WORDS, variant, HIDDEN, encoder=encoder)


def _cascade(variant, gated=True):
  encoder = models.GatedGCN(LABELS, 4, gated=gated)
  return models.CascadeCaptioner(WORDS, HIDDEN, variant=variant, encoder=encoder)


_COMBINED = models.CombinedCaptioner(
  WORDS,
  HIDDEN,
  attention=3,
  encoder=models.GatedGCN(LABELS, 4),
  triple_encoder=models.TripleEncoder(count=3),
)
MODELS = {
  "nic": _hierarchical("nic"),
  "obj": _hierarchical("obj"),
  "rel-mean": _hierarchical("rel"),
  "rel-max": _hierarchical("rel", "max"),
  "rel-lstm": _hierarchical("rel", "lstm"),
  "obj+rel-c": _hierarchical("obj+rel-c"),
  "obj+rel-a": _hierarchical("obj+rel-a"),
  "i": _cascade("i"),
  "g": _cascade("g"),
  "g-ungated": _cascade("g", gated=False),
  "i+g": _cascade("i+g"),
  "combined": _COMBINED,
  "combined-no-graph": _COMBINED.clone(normalize=True),
  "combined-no-regions": _COMBINED,
}


class Unusual(models.Captioner):
  """A researcher's model: integer state, tied weights, a stock cell, shared layers."""

  vocab_size: int = WORDS
  hidden: int = HIDDEN

  def setup(self):
    self.table = nn.Embed(self.vocab_size, self.hidden)
    self.start, self.twice = nn.Dense(self.hidden), nn.Dense(self.hidden)
    self.cell, self.norm = nn.GRUCell(self.hidden), nn.LayerNorm()
    self.drop = models.Dropout(0.3)

  def encode(self, regions, graph):
    values = self.start(regions.features)
    return (values, regions.mask), (self.twice(values[0]), jnp.int32(0))

  def embed(self, word):
    return word

  def step(self, memory, state, embedded):
    (values, mask), (h, time) = memory, state
    context = jax.nn.softmax(self.twice(values) @ h, where=mask) @ values
    h, _ = self.cell(h, self.drop(self.table(embedded)) + self.twice(context))
    return (h, time + 1), (self.norm(h), time)

  def readout(self, output):
    h, time = output
    return self.table.attend(h) * (1 + time / 4).astype(h.dtype)


class Normalised(models.Captioner):
  """It rescales a kernel, and has no derivative where a matmul or its state is 0."""

  def setup(self):
    self.table = nn.Embed(WORDS, 6)
    self.word, self.mix = nn.Dense(6, use_bias=False), nn.Dense(6, use_bias=False)
    self.scaled, self.out = nn.WeightNorm(nn.Dense(6)), nn.Dense(6, use_bias=False)

  def encode(self, regions, graph):
    return regions.whole, regions.whole[:6]

  def embed(self, word):
    return unit(self.word(self.table(word)))

  def step(self, memory, h, embedded):
    h = unit(self.mix(unit(h))) + self.scaled(embedded * memory[:6])
    return h, h

  def readout(self, h):
    return self.table.attend(unit(self.out(unit(h))))


def unit(x):
  return x / jnp.linalg.norm(x)


def inputs(name, seed, sizes=((3, 4, 5), (4, 2, 1), (1, 0, 0)), room=(4, 5, 6)):
  """Images with these counts of regions, objects and relations; padding is noise."""
  rng = np.random.default_rng(seed)
  b, (r, n, e), real = len(sizes), room, np.array(sizes)

  def boxes(count):
    return np.sort(rng.random((b, count, 2, 2), np.float32), 2).reshape(b, count, 4)

  regions = Regions(
    features=rng.random((b, r, 8), np.float32),
    boxes=boxes(r),
    mask=np.arange(r) < real[:, :1],
    whole=rng.random((b, 8), np.float32),
  )
  labels, predicates = rng.integers(0, LABELS, (b, n)), rng.integers(0, 2, (b, e))
  graph = SceneGraph(
    labels=labels,
    boxes=boxes(n),
    object_mask=np.arange(n) < real[:, 1:2],
    pairs=rng.integers(0, np.maximum(real[:, 1, None, None], 1), (b, e, 2)),
    predicates=predicates,
    relation_mask=np.arange(e) < real[:, 2:],
    label_vectors=_VECTORS[labels],
    predicate_vectors=_VECTORS[predicates],
  )
  return (
    None if name.endswith("no-regions") else regions,
    None if name.endswith("no-graph") else graph,
  )


def params(model, regions, graph, seed=0, scale=0.5):
  """Every parameter random, biases too, so that no term of an equation hides."""
  one = jax.tree.map(lambda x: jnp.asarray(x[0]), (regions, graph))
  shapes = jax.eval_shape(model.init, jax.random.key(0), *one, jnp.int32(BOS))
  rng = np.random.default_rng(seed)
  return jax.tree.map(
    lambda x: rng.normal(0, scale, x.shape).astype(np.float32), shapes["params"]
  )


def captions(seed, lengths, room):
  """[B, K, T] captions of these lengths, EOS included unless they fill the room."""
  lengths = np.array(lengths)[..., None]
  words = np.random.default_rng(seed).integers(
    NUM_SPECIAL, WORDS, (*lengths.shape[:2], room)
  )
  time = np.arange(room)
  words = np.where((time == lengths - 1) & (lengths < room), EOS, words)
  return (words * (time < lengths)).astype(np.int32)


class Table(models.Captioner):
  """The logits of every word are parameters, one row for each time and last word."""

  vocab_size: int
  length: int

  def setup(self):
    shape = (self.length, self.vocab_size, self.vocab_size)
    self.rows = self.param("rows", nn.initializers.zeros, shape)

  def encode(self, regions, graph):
    return regions.whole, jnp.int32(0)

  def embed(self, word):
    return word

  def step(self, memory, time, word):
    return time + 1, self.rows[time, word]

  def readout(self, output):
    return output


def every_caption(vocab_size, length):
  """All that a search may return: words then EOS, or `length` words."""
  words = range(NUM_SPECIAL, vocab_size)
  ended = [(*c, EOS) for n in range(length) for c in itertools.product(words, repeat=n)]
  return ended + list(itertools.product(words, repeat=length))


def assert_close(found, expected):
  check = functools.partial(np.testing.assert_allclose, rtol=1e-3, equal_nan=False)
  jax.tree.map(functools.partial(check, atol=2e-4), found, expected)


def matmuls(jaxpr):
  for equation in jaxpr.eqns:
    if equation.primitive.name in ("dot_general", "conv_general_dilated"):
      yield equation
    for inner in jax.extend.core.jaxprs_in_params(equation.params):
      yield from matmuls(inner)


def unpadded(tokens):
  return tuple(np.trim_zeros(np.asarray(tokens), "b").tolist())
