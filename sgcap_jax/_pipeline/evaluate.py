"""Decodes a split with a run's best checkpoint, and scores the captions."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import _files, _hosts, metrics
from sgcap_jax._data.formats import coco
from sgcap_jax._data.records import SPLITS
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import configs, fitting, searching
from sgcap_jax._pipeline.assembly import Assembly, examples
from sgcap_jax._pipeline.ensembles import Members
from sgcap_jax._pipeline.prepare import Prepared, prepare
from sgcap_jax._training.parallel import Parallel
from sgcap_jax._training.prediction import predict_all
from sgcap_jax.metrics import _coco

_log = logging.getLogger(__name__)
PER_IMAGE = "per_image.json"

# Keys that cannot change a caption or a score. The contents behind a path can.
NEUTRAL = (
  *configs.INPUTS,
  *configs.NETWORKS,
  *("data.download", "train.parallel", "evaluate.batch_size", "evaluate.show"),
)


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
    "decoding": {"method": config.decode.method} | searching.options_of(config),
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
  search = searching.make_search(config, captioning, len(words), params, parallel)

  def decode(split: str) -> dict[str, str]:
    data = assembly.batches(split)
    tokens = predict_all(parallel, search, data, config.evaluate.batch_size)
    return {
      x.image_id: words.decode(row)
      for x, row in zip(data.examples, tokens, strict=True)
    }

  return decode
