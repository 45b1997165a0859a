"""Keeps a model's training images out of its validation and test splits."""

import dataclasses
import logging
import re
from collections.abc import Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare.importing import BUILDERS, Importer
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs import image_hashes, outputs
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.image_hashes import for_captioner, joined, shared
from sgcap_jax._pipeline.runs.workdir import TrainedOn, Workdir
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._images import copies
from sgcap_jax.data._io import names
from sgcap_jax.data._store import builders
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
_HELD_OUT = ("val", "test")
_COMPARED_IMAGES = 32
_PHOTO_INPUT = re.compile(r"(.*) \(image (.*)\)")


def identify(prepared: Prepared, split: str) -> image_hashes.Identifiers:
  """Maps each image id in `split` to hashes that identify it across data sets."""
  examples, hashes = prepared.splits[split], prepared.photo_hashes
  # COCO's images are identified by their ids, so their pixels need not be hashed.
  ids = (x.image_id for x in examples if not names.coco_id(x.file_name))
  files = {hashes[i]: prepared.photos[i] for i in ids if i in hashes}
  # The synthetic scenes are identified by their file hashes alone.
  is_drawn = prepared.sources.data.source == "scenes"
  pixels = {} if is_drawn else copies.pixel_hashes(files, prepared.data_dir)
  identifiers = {}
  for x in examples:
    photo = hashes.get(x.image_id, "")
    identifiers[x.image_id] = for_captioner(
      x.file_name, x.captions, photo, pixels.get(photo, "")
    )
  return identifiers


def training_images(prepared: Prepared) -> list[str]:
  """Returns the identifying hashes of all training images, as one list."""
  return joined(identify(prepared, "train"))


def photo_of_input(name: str) -> tuple[str, str | None]:
  """Splits "a.jpg (image 7)" into ("a.jpg", "7"). Other names give (name, None)."""
  match = _PHOTO_INPUT.fullmatch(name)
  return (match[1], match[2]) if match else (name, None)


def ancestors_images(sources: Sources, workdir: Workdir | None) -> list[str]:
  """Returns the identifying hashes of the images that earlier runs trained on.

  The earlier runs are those that this run is fine-tuned from, directly or not.
  """
  if workdir and workdir.is_started():
    return learned.ancestors if (learned := workdir.trained_on()) else []
  if not sources.parent:
    return []
  learned = trained_on(model_in(sources.parent), sources)
  return sorted({*learned.own, *learned.ancestors})


def with_aliases(prepared: Prepared, learned: Sequence[str]) -> list[str]:
  """Adds to `learned` the other identifiers of the held-out images that it matches.

  An image that matched by its pixels is then known by its name, even without its file.
  """
  known = set(learned)
  for split in _HELD_OUT if learned else ():
    images = identify(prepared, split)
    known.update(joined(images, shared(images, learned)))
  return sorted(known)


def learned_images(run: Workdir, prepared: Prepared) -> list[str]:
  """Returns the identifiers of the images to exclude when scoring `run`.

  On new data, these are all the images that the weights were trained on. On the run's
  original data, they are only the training images of the runs it was fine-tuned from.
  """
  sources, old, new = prepared.sources, run.fingerprints(), prepared.fingerprints
  is_same = all(old.get(name) == new.get(name) for name in ("captions", "subset"))
  if is_same and run.sources().data.subset == sources.data.subset:
    return ancestors_images(sources, run)
  learned = trained_on(run, sources)
  return learned.own + learned.ancestors + _namesakes_with_same_inputs(run, prepared)


def _namesakes_with_same_inputs(run: Workdir, prepared: Prepared) -> list[str]:
  """Identifies a run's training images by name, where there are no photographs.

  Names alone may recur in another data set. So they count only if a sample of these
  images has the imported features, or else the graphs, that the run stored for them.
  """
  kind = "regions" if prepared.sources.uses_regions else "graphs"
  if prepared.photo_hashes or not (
    stores := stores_of(run, prepared, "captions", kind)
  ):
    return []
  images = stores[0].read(stores[0].ids)
  old_ids = {x["file_name"]: i for i, x in images.items() if x["split"] == "train"}
  has_inputs = set(stores[1].ids)
  examples = [x for split in prepared.splits.values() for x in split]
  namesakes = [x for x in examples if old_ids.get(x.file_name) in has_inputs]
  sample = namesakes[:: 1 + len(namesakes) // _COMPARED_IMAGES]
  old = stores[1].read([old_ids[x.file_name] for x in sample])
  new = prepared.stores[kind].read([x.image_id for x in sample])
  field = "whole" if kind == "regions" else "labels"
  same = sum(
    np.array_equal(old[old_ids[x.file_name]][field], new[x.image_id][field])
    for x in sample
    if x.image_id in new
  )
  if 2 * same <= len(sample):
    return []
  return [key for x in namesakes for key in for_captioner(x.file_name, x.captions)]


def stores_of(run: Workdir, prepared: Prepared, *kinds: str) -> list[Store]:
  """Opens a run's stores of these kinds, or none if any of them is gone."""
  fingerprints = run.fingerprints()
  if not fingerprints.keys() & prepared.stores.keys() >= set(kinds):
    return []
  stores = [Store(BUILDERS[x], prepared.data_dir, fingerprints[x]) for x in kinds]
  return stores if all(store.is_complete() for store in stores) else []


def without(prepared: Prepared, learned: Sequence[str]) -> Prepared:
  """Drops the validation and test images whose identifiers are in `learned`."""
  if not learned:
    return prepared
  splits, notes = dict(prepared.splits), list(prepared.notes)
  for split in _HELD_OUT:
    if seen := shared(identify(prepared, split), learned):
      splits[split] = [x for x in splits[split] if x.image_id not in seen]
      notes.append(
        f"{len(seen):,} of the {len(prepared.splits[split]):,} {split} images are left "
        "out, since these weights have been trained on them."
      )
      _log.warning("%s", notes[-1])
  emptied = tuple(x for x in _HELD_OUT if prepared.splits[x] and not splits[x])
  return dataclasses.replace(prepared, splits=splits, notes=notes, emptied=emptied)


def with_note_on_ancestors(prepared: Prepared, run: Workdir) -> Prepared:
  """Adds a warning if `run` is scored on images that an earlier run trained on.

  This affects only runs that were fine-tuned with release 0.1.0, which did not drop
  such images from the validation and test splits.
  """
  if run.trained_on() or not run.sources().parent:
    return prepared
  try:
    learned = trained_on(run, prepared.sources).ancestors
  except UserError:  # The run must still open if the earlier runs are unreadable.
    return prepared
  if not (count := sum(len(shared(identify(prepared, x), learned)) for x in _HELD_OUT)):
    return prepared
  note = (
    f"The run that this one started from was trained on {count:,} of its validation "
    "and test images, which flatters the scores. A new run leaves those out."
  )
  _log.warning("%s", note)
  return dataclasses.replace(prepared, notes=[*prepared.notes, note])


def trained_on(run: Workdir, sources: Sources) -> TrainedOn:
  """Returns a run's training images, reconstructing the list if it was not saved."""
  if stored := run.trained_on():
    return stored
  data_dir = builders.data_dir(sources.data.dir)
  ancestors: set[str] = set()
  seen, parent = {run.path}, run.sources().parent
  while parent and (older := model_in(parent)).path not in seen:
    if not older.is_started():
      break
    ancestors |= _worked_out(older, data_dir)
    seen.add(older.path)
    parent = older.sources().parent
  return TrainedOn(sorted(_worked_out(run, data_dir)), sorted(ancestors))


def _worked_out(run: Workdir, data_dir: Path) -> set[str]:
  """Reconstructs the identifiers of the images that `run` was trained on.

  Every image of the run counts, unless it is known to be a validation or test image.
  """
  fingerprints, identifiers, held_out = run.fingerprints(), {}, set()
  for fingerprint in fingerprints.values():
    for name, photo in fingerprint.inputs.items():
      file_name, image_id = photo_of_input(name)
      if image_id:
        identifiers[image_id] = for_captioner(file_name, (), photo)
  used = set(identifiers)
  folders = data_dir, builders.data_dir(run.sources().data.dir)
  stores = (Store(builders.SgcapCaptions, x, fingerprints["captions"]) for x in folders)
  written = (x for x in stores if (x.path / "dataset_info.json").exists())
  if store := next(written, None):
    for image_id, image in store.read(list(used) or store.ids).items():
      more = for_captioner(image["file_name"], image["captions"])
      identifiers[image_id] = identifiers.get(image_id, set()) | more
      held_out |= {image_id} if image["split"] in _HELD_OUT else set()
  elif not identifiers:  # Count every image, since the splits may have changed.
    try:
      images = Importer(run.sources()).images
    except UserError as error:
      raise UserError(
        f"{run.path} does not list the images that it was trained on, and its prepared "
        f"data are gone, so its captions must be read again. {error}"
      ) from error
    identifiers = {
      i: for_captioner(x["file_name"], x["captions"]) for i, x in images.items()
    }
  for split in _HELD_OUT:
    if (file := run.results(split) / outputs.CAPTIONS).exists():
      held_out |= set(coco.read_results(file))
  return set(joined(identifiers, identifiers.keys() - held_out))
