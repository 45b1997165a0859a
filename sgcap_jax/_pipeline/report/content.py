"""Gathers what the page shows, as JSON values."""

import base64
import io
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils.epath import Path

from sgcap_jax import metrics
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.captioning.evaluate import Results
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.report import attention
from sgcap_jax._pipeline.runs.ensembles import EnsembleRuns
from sgcap_jax._pipeline.runs.workdir import STAGES, Workdir
from sgcap_jax._runtime import history
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._images import photo_files, photos

_log = logging.getLogger(__name__)
_SIDE = 640


def gather(
  assembly: Assembly, members: EnsembleRuns, results: Results, count: int
) -> dict[str, Any]:
  """The page's content, for images evenly spaced in rank from the best to the worst."""
  workdir, split, sources = members.first, results.scores["split"], assembly.sources
  if not results.captions:
    raise UserError(f"The weights have been trained on every {split} image.")
  if not (names := [name for name in metrics.SCORES if name in results.scores]):
    raise UserError("None of evaluate.metrics could run, so images cannot be ranked.")
  examples = assembly.prepared.splits[split]
  scores = results.per_image
  ranked_by = "CIDEr" if "CIDEr" in names else names[-1]
  order = np.argsort([-row[ranked_by] for row in scores], kind="stable")
  ranks = np.unique(np.linspace(0, len(order) - 1, count).round().astype(int))
  chosen = [examples[row] for row in order[ranks]]
  captions = [
    assembly.tokenizer.split(results.captions[example.image_id]) for example in chosen
  ]
  captions = [words[: assembly.decode.max_length] for words in captions]
  seen = attention.of_images(assembly, members, split, order[ranks], captions)
  paths = _photo_paths(assembly, chosen)
  # Given boxes are in the frame that is stored, and computed ones in the upright one.
  turn = sources.reads_photos
  decoding = photos.Decoding(_SIDE, photos.PixelRules.of(sources.data), turn)
  images = [
    {
      "id": example.image_id,
      "file": example.file_name,
      "rank": int(rank) + 1,
      "scores": {name: scores[order[rank]][name] for name in names},
      "words": words,
      "references": example.captions,
      "photo": _embedded(paths.get(example.image_id), decoding),
      **look,
    }
    for rank, example, words, look in zip(ranks, chosen, captions, seen, strict=True)
  ]
  return {
    "title": workdir.path.name,
    "model": assembly.model_settings.target.rpartition(":")[2],
    "scores": results.scores,
    "metrics": names,
    "rankedBy": ranked_by,
    "log": history.read(workdir.path),
    "firstStageStep": _first_stage_step(workdir),
    "images": images,
  }


def _first_stage_step(workdir: Workdir) -> int:
  """The step of cross-entropy that self-critical training went on from."""
  best = Checkpoints(workdir.checkpoints(STAGES[0])).best()
  return best[1] if best else 0


def _photo_paths(
  assembly: Assembly, examples: Sequence[StoredExample]
) -> dict[str, Path]:
  """A run on given features may have photographs too."""
  if assembly.prepared.photos or not (root := Importer(assembly.sources).root):
    return assembly.prepared.photos
  images = {x.image_id: {"file_name": x.file_name, "split": ""} for x in examples}
  return photo_files.search(root, images)[0]


def _embedded(path: Path | None, decoding: photos.Decoding) -> dict[str, Any] | None:
  if path is None:
    return None
  try:
    image = decoding.load(path).image
  except UserError as error:
    _log.warning("%s", error)
    return None
  image.thumbnail((_SIDE, _SIDE))
  image.save(file := io.BytesIO(), "JPEG", quality=88)
  url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
  return {"url": url, "aspect": image.width / image.height}
