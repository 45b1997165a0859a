"""A run's first weights: random ones, or another run's, mapped word by word."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np
from etils.epath import Path
from flax import traverse_util

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.assembly import Assembly
from sgcap_jax._pipeline.workdir import Workdir

_log = logging.getLogger(__name__)


def first_params(assembly: Assembly) -> Any:
  if init_from := assembly.config.train.init_from:
    return _inherited_params(assembly, Workdir(Path(init_from)))
  return random_params(assembly)


def random_params(assembly: Assembly) -> Any:
  captioning, key = assembly.captioning, jax.random.key(assembly.config.seed)
  return jax.jit(captioning._init)(key, captioning.label_vectors, assembly.first_image)


def _inherited_params(assembly: Assembly, parent: Workdir) -> Any:
  """The parent's best weights. Rows of words and labels that it lacks are random."""

  def flat(params: Any) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep="/")

  def shapes(**extra: int) -> dict[str, Any]:
    captioning = dataclasses.replace(assembly.captioning, model=assembly.model(**extra))
    arguments = (jax.random.key(0), captioning.label_vectors, assembly.first_image)
    return flat(jax.eval_shape(captioning._init, *arguments))

  old = flat(parent.params(parent.best()))
  new = flat(jax.device_get(random_params(assembly)))
  if different := sorted(old.keys() ^ new.keys()):
    raise UserError(
      f"train.init_from: {parent.path} holds another model; only one of the two has "
      f"{some(different)}."
    )

  # An axis belongs to a vocabulary if it grows with it, whatever the model calls it.
  ours, theirs = assembly.lexicon, parent.lexicon()
  words = ours.words.positions_in(theirs.words)
  labels = ours.labels.positions_in(theirs.labels)
  vocabularies = [(shapes(extra_words=1), words), (shapes(extra_labels=1), labels)]
  for name, fresh in new.items():
    value, is_known = old[name], np.ones(fresh.shape, bool)
    for grown, positions in vocabularies:
      for axis in np.flatnonzero(np.not_equal(grown[name].shape, fresh.shape)):
        if value.ndim == fresh.ndim and fresh.shape[axis] == len(positions):
          value = np.take(value, positions, axis, mode="clip")
          np.moveaxis(is_known, axis, 0)[positions < 0] = False
    if value.shape != fresh.shape:
      raise UserError(
        f"train.init_from: {name} is {old[name].shape} in {parent.path} and "
        f"{fresh.shape} here. Use the model settings in its config.json."
      )
    new[name] = np.where(is_known, value, fresh)
  _log.info(
    "Starting from %s; %d words and %d labels are new.",
    *(parent.path, (words < 0).sum(), (labels < 0).sum()),
  )
  return traverse_util.unflatten_dict(new, sep="/")
