"""Decodes a split with a run's best checkpoint, and scores the captions."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from etils.epath import Path
from jax import Array
from ml_collections import ConfigDict

from sgcap_jax import _files, _hosts, decoding, metrics
from sgcap_jax._data.formats import coco
from sgcap_jax._data.records import SPLITS
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import configs, fitting
from sgcap_jax._pipeline.assembly import Assembly, examples
from sgcap_jax._pipeline.ensembles import Members
from sgcap_jax._pipeline.prepare import Prepared, prepare
from sgcap_jax._training.parallel import Parallel
from sgcap_jax._training.prediction import predict_all
from sgcap_jax.decoding import _keys, _recording
from sgcap_jax.metrics import _coco
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning

_log = logging.getLogger(__name__)
PER_IMAGE = "per_image.json"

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
  folder: Path


def check_settings(config: ConfigDict) -> None:
  _coco.metric_names(config.evaluate.metrics.split(","))
  if (file := config.evaluate.vectors) and not Path(file).is_file():
    raise UserError(f"evaluate.vectors is {file}, which is not a file.")


def settled(config: ConfigDict, members: Members) -> tuple[ConfigDict, list[str]]:
  """The config, fitted and checked, and the changes in it that can change a result."""
  check_settings(config)
  config = fitting.fitted(config)
  differences = configs.differences(members.first.config(), config)
  configs.check_unchanged(differences, ("model.",))
  changes = [how for key, how in differences.items() if key not in NEUTRAL]
  return config, changes + members.changes()


def assemble(config: ConfigDict, prepared: Prepared, members: Members) -> Assembly:
  members.first.check_same_features(prepared.recipes)
  return Assembly(config, prepared, members.lexicon())


def evaluate(
  config: ConfigDict, members: Members, split: str, again: bool = True
) -> tuple[Assembly, Results]:
  """With other settings or data than the run's, results go to a folder of their own."""
  check_choice("--split", split, SPLITS)
  config, changes = settled(config, members)
  assembly = assemble(config, prepare(config, members.first), members)
  changes += members.first.data_changes(assembly.prepared.recipes)
  parallel = Parallel(config.train.parallel)
  return assembly, decode_and_score(assembly, members, split, parallel, changes, again)


def decode_and_score(
  assembly: Assembly,
  members: Members,
  split: str,
  parallel: Parallel,
  changes: list[str] | None = None,
  again: bool = False,
) -> Results:
  """Writes `results/<split>/`, unless it holds these very results and not `again`."""
  config, prepared = assembly.config, assembly.prepared
  method: dict[str, Any] = {
    "split": split,
    "splits": {name: len(images) for name, images in prepared.splits.items()},
    "decoding": {"method": config.decode.method} | _search_options(config),
    "checkpoint": members.checkpoints[0]._asdict(),
    "metrics": _coco.metric_names(config.evaluate.metrics.split(",")),
  }
  vectors = config.evaluate.vectors or config.vectors.file
  if vectors and "WMD" in method["metrics"]:
    method["vectors"] = Path(vectors).name
  method |= {"changes": changes} if changes else {}
  method |= {"notes": prepared.notes} if prepared.notes else {}
  folder = members.first.results(split, changes or [], prepared.recipes)
  references = {e.image_id: e.captions for e in examples(prepared, split)}
  scores_file, captions_file = folder / "scores.json", folder / "captions.json"

  def stored() -> Any:
    files = (scores_file, captions_file, folder / PER_IMAGE)
    if not again and all(file.exists() for file in files):
      scores = _files.read_json(scores_file)
      if all(scores.get(key) == value for key, value in method.items()):
        return scores, coco.read_results(captions_file)

  if found := _hosts.on_leader(stored):
    return Results(found[0], found[1], references, folder)
  captions = make_decoder(assembly, members, parallel)(split)

  def score() -> dict[str, Any]:
    scores = metrics.score_captions(
      captions,
      references,
      method["metrics"],
      vectors=vectors,
      spice_jars=config.evaluate.spice_jars,
      per_image=True,
    )
    scores_file.unlink(missing_ok=True)  # It must never stand beside other captions.
    coco.write_results(captions_file, captions)
    coco.write_per_image(folder / PER_IMAGE, scores.pop("per_image"))
    _files.write_json(scores_file, scores | method)
    _log.info("Wrote %s.", folder)
    return scores | method

  return Results(_hosts.on_leader(score), captions, references, folder)


def make_decoder(
  assembly: Assembly, members: Members, parallel: Parallel
) -> Callable[[str], dict[str, str]]:
  """Maps the name of a split to its captions, by image id."""
  config, words = assembly.config, assembly.lexicon.words
  captioning, params = members.load(assembly)
  params = parallel.replicate(params)
  search = make_search(config, captioning, len(words), params, parallel)

  def decode(split: str) -> dict[str, str]:
    data = assembly.batches(split)
    tokens = predict_all(parallel, search, data, config.evaluate.batch_size)
    return {
      x.image_id: words.decode(row)
      for x, row in zip(data.examples, tokens, strict=True)
    }

  return decode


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
