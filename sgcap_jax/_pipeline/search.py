"""Compiles caption decoding, such as beam search, as set in `config.decode`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from sgcap_jax import decoding, tasks
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import DecodeSettings
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime.parallel import Mapped, Parallel
from sgcap_jax.decoding import Decoder, Encoding
from sgcap_jax.metrics import CiderD, DocumentFrequencies
from sgcap_jax.models import PretrainedCaptioner
from sgcap_jax.models._ensemble import Guided
from sgcap_jax.structs import Batch


def _beam(
  decoder: Decoder, encoding: Encoding, keys: Array, count: int, **options: PyTree
) -> Array:
  options["beam_size"] = max(options["beam_size"], count)
  return decoding.beam_search(decoder, encoding, count=count, **options)[0]


def _greedy(
  decoder: Decoder, encoding: Encoding, keys: Array, count: int, **options: PyTree
) -> Array:
  if count > 1:
    raise UserError(
      "Greedy decoding has one caption. Use another decode.method, such as beam."
    )
  return decoding.greedy(decoder, encoding, **options)[:, None]


def _diverse(
  decoder: Decoder, encoding: Encoding, keys: Array, count: int, **options: PyTree
) -> Array:
  return decoding.diverse_beam_search(decoder, encoding, groups=count, **options)[0]


def _consensus(
  decoder: Decoder,
  encoding: Encoding,
  keys: Array,
  count: int,
  *,
  similarity: Callable[[Array, Array], Array],
  voters: int,
  voter_temperature: float,
  beam_size: int,
  length_penalty: float,
  **rules: PyTree,
) -> Array:
  """Picks the beams that agree best with sampled captions.

  All images get the same random key, so that a caption depends on its photograph alone.
  """
  keys, size = jnp.broadcast_to(jax.random.key(0), keys.shape), max(beam_size, count)
  beams = dict(beam_size=size, length_penalty=length_penalty)
  candidates = _beam(decoder, encoding, keys, size, **beams, **rules)
  samples = decoding.sample(
    decoder, encoding, keys, count=voters, temperature=voter_temperature, **rules
  )
  return decoding.consensus(similarity, samples, candidates)[0][:, :count]


class Method(NamedTuple):
  decode: Callable[..., Array]  # gives [B, count, T] captions
  keys: tuple[str, ...]  # the keys of the `decode` section that it takes
  ranks: bool = True  # whether its captions come best first
  takes_cider: bool = False  # whether it needs a CIDEr-D scorer


_BEAM_KEYS = ("beam_size", "length_penalty")
_CONSENSUS_KEYS = (*_BEAM_KEYS, "voters", "voter_temperature")
METHODS = {
  "beam": Method(_beam, _BEAM_KEYS),
  "greedy": Method(_greedy, ()),
  "sample": Method(decoding.sample, ("temperature", "top_k", "top_p"), ranks=False),
  "diverse": Method(_diverse, (*_BEAM_KEYS, "diversity")),
  "consensus": Method(_consensus, _CONSENSUS_KEYS, takes_cider=True),
}


def options_of(decode: DecodeSettings | ConfigDict) -> dict[str, object]:
  keys = ("max_length", "no_repeat_ngram", *METHODS[decode.method].keys)
  shortest = {"min_length": decode.min_length} if decode.min_length else {}
  return {key: getattr(decode, key) for key in keys} | shortest


class Search:
  """Generates captions for sharded batches, on any number of devices.

  A batch's optional [B, 1, 3, L, F] `focus`, from `data.FocusWords`, steers each
  image's captions towards an object or a relation. For a pretrained captioner it is
  [B, 1, F], from the method `focus` of its vocabulary.

  Args:
    captioning: the model and how it is run.
    params: its parameters.
    vocab_size: the number of words, with the special tokens.
    decode: the config's `decode` section.
    parallel: the devices.
    frequencies: returns the training captions' n-gram counts, for consensus decoding.

  Example:
    parallel, decode = training.Parallel(), defaults.captioning().decode
    search = inference.Search(tasks.Captioning(model), params, 20, decode, parallel)
  """

  def __init__(
    self,
    captioning: tasks.Captioning,
    params: Params,
    vocab_size: int,
    decode: DecodeSettings | ConfigDict,
    parallel: Parallel,
    frequencies: Callable[[], DocumentFrequencies] | None = None,
  ) -> None:
    captioning, params = captioning.merged(params)
    self._captioning, self._parallel = captioning.for_inference(), parallel
    self._method, self._options = METHODS[decode.method].decode, options_of(decode)
    is_prompted = isinstance(captioning.model, PretrainedCaptioner)
    self._guidance = 0 if is_prompted else decode.guidance

    def precompute(params: Params, constants: PyTree) -> PyTree:
      decoder = self._captioning.with_constants(constants).decoder(params)
      return decoder.precompute(vocab_size)

    scorers = {}
    if METHODS[decode.method].takes_cider:
      if frequencies is None:
        raise UserError(f"decode.method={decode.method} needs Search's `frequencies`.")
      scorers["cider"] = CiderD.from_frequencies(frequencies())
    is_used = jax.eval_shape(precompute, params, captioning.constants) is not None
    tables = jax.jit(precompute)(params, captioning.constants) if is_used else None
    self._params, self._constants = parallel.replicate(
      (params, (captioning.constants, tables, scorers))
    )
    self._programs: dict[tuple[int, bool], Mapped] = {}
    self._log_probs = parallel.map(self._score, is_update=False)

  def captions(
    self, count: int = 1, seed: int = 0, is_forced: bool = True
  ) -> functools.partial[Array]:
    """Returns a function from a sharded batch to [devices, B, count, T] tokens.

    Unless `is_forced`, no word is forced or banned for the sake of a focus.
    """
    if (options := (count, is_forced)) not in self._programs:
      search = functools.partial(self._search, *options)
      self._programs[options] = self._parallel.map(search, is_update=False)
    constants = self._constants, self._parallel.replicate(jax.random.key(seed))
    return functools.partial(self._programs[options], self._params, constants)

  def log_probs(self, batch: Batch) -> Array:
    """Returns the log-probability of each token of a sharded batch's captions."""
    return self._log_probs(self._params, self._constants, batch)

  def _search(
    self, count: int, is_forced: bool, params: Params, constants: PyTree, batch: Batch
  ) -> Array:
    (model_constants, tables, scorers), key = constants
    captioning = self._captioning.with_constants(model_constants)
    if batch.focus is not None and self._guidance and captioning.model.can_steer:
      guided = Guided(captioning.model, self._guidance)
      frozen = captioning.frozen and {"model": captioning.frozen}
      captioning = dataclasses.replace(captioning, model=guided, frozen=frozen)
      params, tables = {"model": params}, None
    decoder, encoding = captioning.encode(params, None, batch)
    decoder = dataclasses.replace(decoder, precomputed=tables)
    keys = tasks.example_keys(key, batch.index)
    encoded = decoder, encoding.focused(batch.focus, is_forced)
    options = dict(self._options)
    if cider := scorers.get("cider"):
      options["similarity"] = lambda *both: cider.pairwise(*map(captioning.words, both))
    return self._method(*encoded, keys, count=count, **options)

  def _score(self, params: Params, constants: PyTree, batch: Batch) -> Array:
    plain = dataclasses.replace(self._captioning, skip_padding=False)
    decoder, encoding = plain.with_constants(constants[0]).encode(params, None, batch)
    encoded = decoder, encoding.focused(batch.focus)
    return decoding.token_log_probs(*encoded, jnp.asarray(batch.captions))
