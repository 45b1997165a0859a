"""Auxiliary losses, which a model adds with `self.sow("losses", name, value)`."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.structs import Totals

COLLECTION = "losses"
Sown = dict[str, Totals]  # by "loss/<name>"


def collect(variables: PyTree) -> Sown:
  """Sums, by name, the losses that one call of a model sowed in any of its modules."""
  by_path = traverse_util.flatten_dict(variables.get(COLLECTION, {}))
  return add(
    {f"loss/{path[-1]}": _as_totals(value)}
    for path, values in by_path.items()
    for value in jax.tree.leaves(values, is_leaf=lambda x: isinstance(x, Totals))
  )


def _as_totals(value: Totals | Array) -> Totals:
  if not isinstance(value, Totals):
    value = Totals(value, jnp.asarray(jnp.size(value)))
  count = jax.lax.stop_gradient(jnp.sum(value.count))
  return Totals(jnp.sum(value.total, dtype=jnp.float32), count)


def add(parts: Iterable[Sown]) -> Sown:
  """Merges losses. Those of one name add their totals and their counts."""
  merged: Sown = {}
  for part in parts:
    for name, x in part.items():
      merged[name] = jax.tree.map(jnp.add, merged[name], x) if name in merged else x
  return merged


def sum_over_batch(per_image: Sown, per_token: Sown, captions: Array) -> Sown:
  """Sums [B] losses, and [T, B, K] losses wherever [B, K, T] captions are not PAD."""
  is_token = jnp.moveaxis(captions, 2, 0) != PAD
  real = jax.tree.map(lambda x: jnp.where(is_token, x, 0), per_token)
  return add(jax.tree.map(jnp.sum, (per_image, real)))


def forbid_gradient(result: Array, dropped: Sown, function: str) -> Array:
  """Returns `result`. If any losses were `dropped`, differentiating it is an error."""
  if not dropped:
    return result
  message = (
    f"The model sows {', '.join(sorted(dropped))}, which a gradient of "
    f"decoding.{function} would leave out. Use decoding.teacher_forced_totals or "
    "decoding.teacher_forcing, which return the sown losses as well."
  )
  return _without_derivative(message, result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(message: str, x: Array) -> Array:
  return x


@_without_derivative.defjvp
def _(message: str, primals: PyTree, tangents: PyTree) -> PyTree:
  raise UserError(message)
