"""Makes a run's first weights: random ones, or a parent's with room for more words."""

import dataclasses
import logging
import math
import shlex
from collections.abc import Mapping

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.networks import make_model
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pytrees import Params
from sgcap_jax._text.vocabulary import UNK
from sgcap_jax.data._batches.random_batches import random_batch
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning

_log = logging.getLogger(__name__)
Shapes = dict[str, tuple[int, ...]]
_NEW_WORDS_MARGIN = 3  # Together, new words start so many nats below an average word.


def first_params(assembly: Assembly) -> Params:
  if init_from := assembly.sources.parent:
    return _inherited_params(assembly, model_in(init_from))
  return random_params(assembly)


def random_params(assembly: Assembly) -> Params:
  captioning, key = assembly.captioning, jax.random.key(assembly.sources.seed)
  return jax.jit(captioning.init)(key, assembly.first_image)


def check_fits(model: ConfigDict, focus: float, parent: Workdir) -> None:
  """Refuses, without any data, model settings that the parent's weights do not fit."""
  stored, fingerprints = parent.config().model, parent.fingerprints()
  if bool(was := parent.config().train.focus) != bool(focus):
    raise UserError(
      f"train.init_from: the weights in {parent.path} take {'a' if was else 'no'} "
      f"focus. To use them, give --config.train.focus={was}"
    )
  if not (changed := configs.differences(stored, model)):
    return
  width = fingerprints["regions"].settings["width"] if "regions" in fingerprints else 1
  sizes = dict(words=5, labels=5, length=2, regions=2, objects=2, relations=2)
  batch = random_batch(1, width=width, **sizes)
  batch = dataclasses.replace(
    batch,
    regions=batch.regions if "regions" in fingerprints else None,
    graph=batch.graph if "graphs" in fingerprints else None,
  )
  lexicon = parent.lexicon()
  vectors = lexicon.label_vectors()
  old, new = (
    _shapes(
      Captioning(make_model(x.to_dict(), lexicon, focus), label_vectors=vectors), batch
    )
    for x in (stored, model)
  )
  if different := _different(old, new):
    flags = shlex.join(f"--config.model.{key}={stored.get(key)}" for key in changed)
    raise UserError(
      f"train.init_from: the weights in {parent.path} do not fit this model, in "
      f"{some(different, 3)}. To use them, give {flags}"
    )


def _shapes(captioning: Captioning, batch: Batch) -> Shapes:
  params = jax.eval_shape(captioning.init, jax.random.key(0), batch)
  return {name: x.shape for name, x in _flat(params).items()}


def _flat(params: Params) -> dict[str, np.ndarray]:
  return traverse_util.flatten_dict(params, sep="/")


def _different(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
  return [name for name in sorted({*a, *b}) if a.get(name) != b.get(name)]


def _inherited_params(assembly: Assembly, parent: Workdir) -> Params:
  """Grows the parent's best weights for new words, so that its captions stay.

  A new word starts as the mean word, whose logit is never the highest (Hewitt 2021).
  A new label starts as `<unk>`, which is what the parent took it for.
  """

  def shapes(**extra: int) -> Shapes:
    settings = assembly.settings
    model = make_model(settings.model, assembly.lexicon, settings.train.focus, **extra)
    captioning = dataclasses.replace(assembly.captioning, model=model)
    return _shapes(captioning, assembly.first_image)

  ours, theirs = assembly.lexicon, parent.lexicon()
  words = len(ours.words) - len(theirs.words)
  labels = len(ours.labels) - len(theirs.labels)
  params = _flat(parent.params(parent.best()))
  # An axis belongs to a vocabulary if it grows with it, whatever the model calls it.
  wanted, old_words = shapes(), shapes(extra_words=-words)
  old = shapes(extra_words=-words, extra_labels=-labels)
  if different := _different({name: x.shape for name, x in params.items()}, old):
    raise UserError(
      f"train.init_from: the weights in {parent.path} do not fit this model, in "
      f"{some(different)}. Its code may have changed since."
    )
  for name, value in params.items():
    for axis in np.flatnonzero(np.not_equal(old[name], old_words[name])).tolist():
      value = _grown(value, value.take([UNK], axis), old_words[name][axis], axis)
    for axis in np.flatnonzero(np.not_equal(old_words[name], wanted[name])).tolist():
      row = value.mean(axis, keepdims=True)
      if value.ndim == 1:  # The logits' bias.
        row = row - np.float32(math.log(words) + _NEW_WORDS_MARGIN)
      value = _grown(value, row, wanted[name][axis], axis)
    params[name] = value
  _log.info(
    "Starting from %s; %d words and %d labels are new.", parent.path, words, labels
  )
  return traverse_util.unflatten_dict(params, sep="/")


def _grown(value: np.ndarray, row: np.ndarray, size: int, axis: int) -> np.ndarray:
  return np.concatenate([value, row.repeat(size - value.shape[axis], axis)], axis)
