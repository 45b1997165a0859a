"""Captions val2014 and test2014, and packs them for COCO's test server."""

import dataclasses
import functools
import io
import json
import logging
import zipfile
from collections.abc import Mapping

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.captioning import evaluate
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.prepare.prepare import prepare
from sgcap_jax._pipeline.runs import outputs
from sgcap_jax._runtime import hosts
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax.data._captions import caption_files
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._datasets import subsets
from sgcap_jax.data._records import Record

_log = logging.getLogger(__name__)
IMAGE_COUNTS = {"val2014": 40_504, "test2014": 40_775}
SERVER_IS_CLOSED = (
  "CodaLab, which ran COCO's test server, took no submissions after 2025, and no "
  "successor was known in April 2026. This command only writes the file, and sends it "
  "nowhere."
)
_SPLITS = {"val2014": "val", "test2014": "test"}
_TEST_LIST = "image_info_test2014.json"


class _ServerImages(Importer):
  """Imports the images that COCO's server scores, in place of the captioned ones."""

  @functools.cached_property
  def parts(self) -> dict[str, dict[str, Record]]:
    if not (test := caption_files.search(self.root, _TEST_LIST)):
      raise UserError(
        f"data.root, {self.root}, has no annotations/{_TEST_LIST}. Unpack COCO's "
        "image_info_test2014.zip and test2014.zip there."
      )
    if listed := caption_files.search(self.root, "captions_val2014.json"):
      val = _listed(listed[0])
    else:
      captioned = self.captions.read(self.captions.ids)
      val = {i: x for i, x in captioned.items() if subsets.is_val2014(x)}
    if not val:
      raise UserError(f"data.root, {self.root}, has no captions of val2014.")
    parts = {"val2014": val, "test2014": _listed(test[0])}
    if both := [image_id for image_id in val if image_id in parts["test2014"]]:
      raise UserError(f"Images {some(both)} are in both val2014 and {test[0]}.")
    return parts

  @functools.cached_property
  def images(self) -> dict[str, Record]:
    return {
      image_id: image | {"split": _SPLITS[name], "captions": [""], "tokens": [""]}
      for name, part in self.parts.items()
      for image_id, image in part.items()
    }


def _listed(path: Path) -> dict[str, Record]:
  return {
    x.image_id: dict(
      file_name=x.file_name, size=np.array(x.size or []), coco_id=x.coco_id, imgid=""
    )
    for x in coco.read_image_list(path)
  }


def submit(model: TrainedModel, out: Path | None) -> dict[str, object]:
  """Writes the zip of val2014 and test2014 captions, and returns a summary."""
  _log.warning("%s", SERVER_IS_CLOSED)
  model, changes = evaluate.checked(model)
  changes += model.checkpoint_changes()
  run, sources = model.folder, model.settings.sources
  path = out or run.results("server", changes) / "results.zip"
  checkpoints = [member.checkpoint for member in model.members]
  source = [run.fingerprints()["captions"].key, checkpoints, changes]
  hosts.on_leader(lambda: outputs.check_may_write(path, None, source))
  all_images = dataclasses.replace(
    sources.data.without_split_limits(), max_images=None, subset="all"
  )
  files = _ServerImages(sources := dataclasses.replace(sources, data=all_images))
  warnings = []
  for name, part in files.parts.items():
    if bad := [repr(i) for i in part if not isinstance(coco.json_id(i), int)]:
      raise UserError(f"The server takes only integer ids, and {name} has {some(bad)}.")
    if len(part) != IMAGE_COUNTS[name]:
      warnings.append(
        f"The server expects {IMAGE_COUNTS[name]:,} images of {name}, and data.root "
        f"lists {len(part):,}. It would refuse this file."
      )
      _log.warning("%s", warnings[-1])

  prepared = prepare(sources, run, files)
  for name, part in files.parts.items():
    ready = {example.image_id for example in prepared.splits[_SPLITS[name]]}
    if missing := [image_id for image_id in part if image_id not in ready]:
      raise UserError(
        f"The server needs a caption for every image of {name}, and {len(missing):,} "
        f"were skipped: {some(missing)}. Mend them, or set graphs.missing=empty."
      )
  run.check_same_features(prepared.fingerprints)
  parallel = Parallel(model.settings.train.parallel)
  evaluation = evaluate.Evaluation(model, prepared, changes, parallel)
  results = {name: evaluation.decode(split) for name, split in _SPLITS.items()}
  hosts.on_leader(lambda: outputs.write(path, _zipped(results), source))
  counts = {name: len(captions) for name, captions in results.items()}
  return {
    "file": str(path),
    **counts,
    "changes": changes,
    "warnings": warnings,
    "note": SERVER_IS_CLOSED,
  }


def _zipped(results: Mapping[str, Mapping[str, str]]) -> bytes:
  with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
    for name, captions in results.items():
      entries = json.dumps(coco.result_entries(captions))
      archive.writestr(f"captions_{name}_sgcap_results.json", entries)
  return buffer.getvalue()
