"""Decodes a split with a run's best checkpoint, and scores the captions."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from ml_collections import ConfigDict

from sgcap_jax import _files, _hosts, decoding, metrics
from sgcap_jax._data.formats import coco
from sgcap_jax._data.records import SPLITS
from sgcap_jax._errors import check_choice
from sgcap_jax._pipeline import configs, fitting
from sgcap_jax._pipeline.assembly import Assembly, examples
from sgcap_jax._pipeline.prepare import prepare
from sgcap_jax._pipeline.workdir import Checkpoint, Workdir
from sgcap_jax._training import loop
from sgcap_jax._training.parallel import Parallel
from sgcap_jax.decoding import _keys, _recording
from sgcap_jax.metrics import _coco
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning

_log = logging.getLogger(__name__)

# Keys that cannot change a caption or a score. The contents behind a path can.
NEUTRAL = (
  *configs.INPUTS,
  *configs.NETWORKS,
  *("data.download", "train.parallel", "evaluate.batch_size", "evaluate.show"),
)
_METHOD_KEYS = {
  "beam": ("beam_size", "length_penalty"),
  "greedy": (),
  "sample": ("temperature", "top_k", "top_p"),
}


@dataclasses.dataclass(frozen=True)
class Results:
  scores: dict[str, Any]
  captions: dict[str, str]  # by image id
  references: dict[str, list[str]]


def evaluate(config: ConfigDict, workdir: Workdir, split: str) -> Results:
  """With other settings or data than the run's, results go to a folder of their own."""
  check_choice("--split", split, SPLITS)
  _coco.metric_names(config.evaluate.metrics.split(","))
  workdir.best()
  config = fitting.fitted(config)
  differences = configs.differences(workdir.config(), config)
  configs.check_unchanged(differences, ("model.",))
  prepared = prepare(config, workdir)
  workdir.check_same_features(prepared.recipes)
  changes = [how for key, how in differences.items() if key not in NEUTRAL]
  changes += workdir.data_changes(prepared.recipes)
  assembly = Assembly(config, prepared, workdir.lexicon())
  parallel = Parallel(config.train.parallel)
  return decode_and_score(assembly, workdir, split, parallel, changes, again=True)


def decode_and_score(
  assembly: Assembly,
  workdir: Workdir,
  split: str,
  parallel: Parallel,
  changes: list[str] | None = None,
  again: bool = False,
) -> Results:
  """Writes `results/<split>/`, unless it holds these very results and not `again`."""
  # Chosen once, since a running job may save between two hosts' looks.
  config, checkpoint = assembly.config, Checkpoint(*_hosts.on_leader(workdir.best))
  method: dict[str, Any] = {
    "split": split,
    "decoding": {"method": config.decode.method} | _search_options(config),
    "checkpoint": checkpoint._asdict(),
    "metrics": _coco.metric_names(config.evaluate.metrics.split(",")),
  }
  method |= {"changes": changes} if changes else {}
  method |= {"notes": notes} if (notes := assembly.prepared.notes) else {}
  folder = workdir.results(split, changes or [], assembly.prepared.recipes)
  references = {e.image_id: e.captions for e in examples(assembly.prepared, split)}

  scores_file, captions_file = folder / "scores.json", folder / "captions.json"

  def stored() -> Any:
    if not again and scores_file.exists() and captions_file.exists():
      scores = _files.read_json(scores_file)
      if all(scores.get(key) == value for key, value in method.items()):
        return scores, coco.read_results(captions_file)

  if found := _hosts.on_leader(stored):
    return Results(found[0], found[1], references)

  params = parallel.replicate(workdir.params(checkpoint))
  vocab_size = len(assembly.lexicon.words)
  search = make_search(config, assembly.captioning, vocab_size, params, parallel)
  data = assembly.batches(split)
  tokens = loop.predict_all(parallel, search, data, config.evaluate.batch_size)
  texts = map(assembly.lexicon.words.decode, tokens)
  captions = dict(zip(references, texts, strict=True))

  def score() -> dict[str, Any]:
    scores = metrics.score_captions(captions, references, method["metrics"]) | method
    scores_file.unlink(missing_ok=True)  # It must never stand beside other captions.
    coco.write_results(captions_file, captions)
    _files.write_json(scores_file, scores)
    _log.info("Wrote %s.", folder)
    return scores

  return Results(_hosts.on_leader(score), captions, references)


def make_search(
  config: ConfigDict,
  captioning: Captioning,
  vocab_size: int,
  params: Any,
  parallel: Parallel,
) -> Callable[[Batch], Array]:
  """Maps a sharded batch to its captions, decoded as the config says."""
  method, options = config.decode.method, _search_options(config)

  def search(params: Any, constants: Any, batch: Batch) -> Array:
    label_vectors, tables = constants
    decoder, encoding = captioning.encode(params, label_vectors, batch)
    encoded = dataclasses.replace(decoder, _tables=tables), encoding
    if method == "beam":
      return decoding.beam_search(*encoded, **options)[0]
    if method == "greedy":
      return decoding.greedy(*encoded, **options)
    image_keys = _keys.fold(jax.random.key(config.seed), batch.index)
    return decoding.sample(*encoded, image_keys, **options)[:, 0]

  @jax.jit
  def tabulate(params: Any) -> Any:
    return _recording.tabulate(captioning._decoder(params), vocab_size)

  tables = tabulate(params) if captioning.skip_padding else None
  constants = parallel.replicate((captioning.label_vectors, tables))
  return functools.partial(parallel.map(search, is_update=False), params, constants)


def _search_options(config: ConfigDict) -> dict[str, Any]:
  keys = ("max_length", "no_repeat_ngram", *_METHOD_KEYS[config.decode.method])
  return {key: config.decode[key] for key in keys}
