"""Teacher forcing that skips padded steps, for any captioner.

The time loop narrows as captions end, so its length is not known when it is compiled,
and its backward pass is spelled out here. Each piece of the model is still
differentiated by JAX. `_teacher._logits` is the plain statement of what this computes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.decoding import _tape
from sgcap_jax.decoding._decoder import Decoder, Encoding, over_captions
from sgcap_jax.decoding._packing import Packing, pad_rows

Params = dict[_tape.Path, Array]


def loss(
  decoder: Decoder,
  encoding: Encoding,
  inputs: Array,
  targets: Array,
  weights: Array,
  weighted_loss: Callable[[Array, Array, Array], Array],
) -> Array:
  """`weighted_loss` of the logits after [B, K, T] inputs, with [B, K] weights."""
  paths = tuple(traverse_util.flatten_dict(decoder.params))

  def forward(differentiable: Any, data: Any) -> tuple[Array, Any]:
    params, memory, state = differentiable
    keys, inputs, targets, weights = data
    sweep = _Sweep(decoder, params, Encoding(memory, state, keys), targets)
    return sweep.run(inputs, targets, weights, weighted_loss)

  def backward(gradients: Any, scale: Array) -> Any:
    grads, d_memory, d_state = jax.tree.map(
      lambda g: g * scale.astype(g.dtype), gradients
    )
    return ({path: grads.get(path) for path in paths}, d_memory, d_state), None

  function = jax.custom_vjp(lambda *args: forward(*args)[0])
  function.defvjp(forward, backward)
  params = traverse_util.flatten_dict(decoder.params)
  return function(
    jax.tree.map(jnp.asarray, (params, encoding.memory, encoding.state)),
    jax.tree.map(jnp.asarray, (encoding.dropout_keys, inputs, targets, weights)),
  )


class _Trace(NamedTuple):
  """What the forward loop keeps of every token, packed."""

  states: Any  # before the step
  dense_outputs: _tape.Tape
  outputs: Any


class _Sweep:
  """One pass forward and back. A name that starts with `d_` is a gradient."""

  def __init__(
    self, decoder: Decoder, params: Params, encoding: Encoding, targets: Array
  ) -> None:
    self.decoder, self.params, self.encoding = decoder, params, encoding
    self.packing = Packing(targets)
    self.keys = self.packing.pack(encoding._token_keys(*targets.shape[1:]))

  def run(
    self, inputs: Array, targets: Array, weights: Array, weighted_loss: Any
  ) -> tuple[Array, tuple[Params, Any, Any]]:
    """The loss, and its gradients for parameters, memory and first state."""
    packing, keys = self.packing, self.keys
    words = packing.pack(inputs)
    weights = packing.pack(jnp.broadcast_to(weights[..., None], targets.shape))
    targets = jnp.where(packing.is_real, packing.pack(targets), PAD)

    def embed(params: Params, words: Array, keys: Any) -> Any:
      return self._with(params)._embed(words, keys)

    def readout(params: Params, outputs: Any, keys: Any, *rest: Array) -> Array:
      return weighted_loss(self._with(params)._readout(outputs, keys, axes=1), *rest)

    def readout_and_back(*args: Any) -> Any:
      params = self._read_by(readout, *args)
      differentiate = jax.value_and_grad(readout, (0, 1), allow_int=True)
      value, (d_params, d_outputs) = differentiate(params, *args)
      return (value, d_params), _only_floats(d_outputs)

    def embed_back(d_embedded: Any, *args: Any) -> Any:
      params = self._read_by(embed, *args)
      _, back = jax.vjp(lambda p: _only_floats(embed(p, *args)), params)
      return back(d_embedded)[0], None

    _, embedded = packing.on_real_tokens(lambda *a: (None, embed({}, *a)), words, keys)
    trace = self._forward(embedded)
    (value, d_readout), d_outputs = packing.on_real_tokens(
      readout_and_back, trace.outputs, keys, targets, weights
    )
    d_step, d_memory, d_state, d_embedded, *dense = self._back(
      embedded, trace, d_outputs
    )
    d_dense, _ = packing.on_real_tokens(self._dense_gradients, *dense)
    d_embed, _ = packing.on_real_tokens(embed_back, d_embedded, words, keys)
    d_params = _sum([*part.items()] for part in (d_readout, d_step, d_dense, d_embed))
    return value, (d_params, d_memory, d_state)

  def _forward(self, embedded: Any) -> _Trace:
    packing = self.packing
    step = self._on_rows(functools.partial(_tape.record, self._step({})))

    def take_step(t: Array | int, state: Any, width: int) -> tuple[Any, _Trace]:
      keys, x = packing.read((self.keys, embedded), t, width)
      (new_state, outputs), dense_outputs = step(keys, self.encoding.memory, state, x)
      return new_state, _Trace(state, dense_outputs, outputs)

    def advance(width: int, t: Array, carry: Any) -> Any:
      state, now = take_step(t, carry[0], width)
      return state, packing.write(carry[1], t, now)

    state = jax.tree.map(
      lambda x: x[packing.order // packing.slots], self.encoding.state
    )
    trace = packing.zeros(jax.eval_shape(lambda: take_step(0, state, packing.rows)[1]))
    for width, first, end in packing.phases():
      carry = (jax.tree.map(lambda x, width=width: x[:width], state), trace)
      state, trace = jax.lax.fori_loop(
        first, end, functools.partial(advance, width), carry
      )
    return trace

  def _back(self, embedded: Any, trace: _Trace, d_outputs: Any) -> Any:
    packing, memory = self.packing, self.encoding.memory

    def replay(params: Params, memory: Any, state: Any, x: Any, keys: Any) -> Any:
      def step(key: Any, memory: Any, state: Any, x: Any) -> Any:
        embedded, dense_outputs = x
        results, dense_inputs = _tape.replay(
          self._step(params), dense_outputs, self.params, key, memory, state, embedded
        )
        return _only_floats(results), dense_inputs

      return self._on_rows(step)(keys, memory, state, x)

    def read(t: Array | int, width: int) -> Any:
      x = (embedded, trace.dense_outputs)
      return packing.read((trace.states, x, self.keys), t, width)

    def retreat(width: int, end: Array, i: Array, carry: Any) -> Any:
      d_state, sums, packed = carry
      t = end - 1 - i
      state, x, keys = read(t, width)
      step = functools.partial(replay, keys=keys)
      _, back, dense_inputs = jax.vjp(step, params, memory, state, x, has_aux=True)
      d_output = packing.read(d_outputs, t, width)
      d_output = jax.tree.map(lambda d: packing.if_alive(t, d, 0), d_output)
      d_params, d_memory, d_state, d_x = _only_floats(back((d_state, d_output)))
      sums = jax.tree.map(jnp.add, sums, (d_params, d_memory))
      return d_state, sums, packing.write(packed, t, (d_x, dense_inputs))

    state, x, keys = read(0, packing.rows)
    params = self._read_by(replay, memory, state, x, keys)
    dense_inputs = jax.eval_shape(replay, params, memory, state, x, keys)[1]
    packed = packing.zeros((_only_floats(x), dense_inputs))
    sums = jax.tree.map(jnp.zeros_like, _only_floats((params, memory)))
    d_state = jax.tree.map(lambda x: x[:0], _only_floats(state))
    for width, first, end in reversed(packing.phases()):
      d_state = jax.tree.map(functools.partial(pad_rows, rows=width), d_state)
      d_state, sums, packed = jax.lax.fori_loop(
        0, end - first, functools.partial(retreat, width, end), (d_state, sums, packed)
      )
    d_state = jax.tree.map(lambda d: self._by_image(d).sum(axis=1), d_state)
    (d_embedded, d_dense_outputs), dense_inputs = packed
    return *sums, d_state, d_embedded, dense_inputs, d_dense_outputs

  def _dense_gradients(self, inputs: _tape.Tape, d_outputs: _tape.Tape) -> Any:
    """One product for each dense layer of the step, over all times at once."""
    terms = []
    for path in inputs:
      for x, d_y in zip(inputs[path], d_outputs[path], strict=True):
        x, d_y = x.reshape(-1, x.shape[-1]), d_y.reshape(-1, d_y.shape[-1])
        both = {(*path, "kernel"): x.T @ d_y, (*path, "bias"): d_y.sum(axis=0)}
        terms.append(
          [
            (p, d.astype(self.params[p].dtype))
            for p, d in both.items()
            if p in self.params
          ]
        )
    return _sum(terms), None

  def _step(self, params: Params) -> Callable[..., Any]:
    return self._with(params)._method("step")

  def _on_rows(self, step: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `step(key, memory, state, x)` over the first rows in sorted order."""
    packing = self.packing

    def on_rows(keys: Any, memory: Any, state: Any, x: Any) -> Any:
      width = len(jax.tree.leaves((state, x))[0])
      if width < packing.rows:
        images = packing.order[:width] // packing.slots
        own = jax.tree.map(lambda m: jnp.take(m, images, axis=0, mode="clip"), memory)
        return jax.vmap(step)(keys, own, state, x)
      # With every row there, an image's captions can share one copy of its memory.
      keys, state, x = jax.tree.map(self._by_image, (keys, state, x))
      results = over_captions(step)(keys, memory, state, x)
      return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[packing.order], results)

    return on_rows

  def _by_image(self, rows: Array) -> Array:
    """Maps all sorted rows back to [B, K, ...]."""
    return rows[jnp.argsort(self.packing.order).reshape(self.packing.images, -1)]

  def _with(self, params: Params) -> Decoder:
    merged = traverse_util.unflatten_dict(self.params | params)
    return dataclasses.replace(self.decoder, params=merged)

  def _read_by(self, function: Callable[..., Any], *args: Any) -> Params:
    """The parameters that `function(params, *args)` reads. Others need no gradient."""
    jaxpr = jax.make_jaxpr(lambda params: function(params, *args))(self.params).jaxpr
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    pairs = zip(sorted(self.params), jaxpr.invars, strict=True)
    return {path: self.params[path] for path, variable in pairs if id(variable) in read}


def _sum(parts: Any) -> Params:
  total: Params = {}
  for part in parts:
    for path, gradient in part:
      total[path] = total[path] + gradient if path in total else gradient
  return total


def _only_floats(tree: Any) -> Any:
  """Masks and other integers have no gradient."""
  return jax.tree.map(
    lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree
  )
