"""Keeps images that weights have learned from out of the splits that score them.

An image is known by its marks: hashes of its photograph's bytes and pixels, of its name
with each caption, and of the id in a name of COCO's. One shared mark is enough.
"""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs import results
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.workdir import TrainedOn, Workdir
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._images import copies
from sgcap_jax.data._io import names
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
_HELD_OUT = ("val", "test")
_PHOTO_INPUT = re.compile(r"(.*) \(image (.*)\)")


def of_split(prepared: Prepared, split: str) -> dict[str, list[str]]:
  """The marks of its images, by id."""
  examples, hashes = prepared.splits[split], prepared.photo_hashes
  # COCO's images have their ids, and are too many to decode for nothing.
  ids = (x.image_id for x in examples if not names.coco_id(x.file_name))
  files = {hashes[i]: prepared.photos[i] for i in ids if i in hashes}
  pixels = {} if prepared.is_drawn else copies.pixel_hashes(files, prepared.data_dir)
  marks = {}
  for x in examples:
    photo = hashes.get(x.image_id, "")
    marks[x.image_id] = [*_marks(x.file_name, x.captions, photo, pixels.get(photo, ""))]
  return marks


def of_training(prepared: Prepared) -> list[str]:
  """The marks of all the training images, as a workdir keeps them."""
  return sorted({x for marks in of_split(prepared, "train").values() for x in marks})


def photo_of_input(name: str) -> tuple[str, str | None]:
  """The file's name in a fingerprint's input and, of a photograph, its image's id."""
  match = _PHOTO_INPUT.fullmatch(name)
  return (match[1], match[2]) if match else (name, None)


def of_ancestors(sources: Sources, workdir: Workdir | None) -> list[str]:
  """The marks of what the weights that a run starts from have learned from."""
  if workdir and workdir.is_started():
    return found.ancestors if (found := workdir.trained_on()) else []
  if not sources.parent:
    return []
  found = trained_on(model_in(sources.parent), sources)
  return sorted({*found.own, *found.ancestors})


def of_run(run: Workdir, sources: Sources, prepared: Prepared) -> list[str]:
  """The marks that keep an image out of a trained run's scores on these data.

  On its own splits, those are its ancestors' alone: an owner's test image stays one,
  with a note, even if it is a copy of a training image.
  """
  old, new = run.fingerprints(), prepared.fingerprints
  is_same = all(old.get(name) == new.get(name) for name in ("captions", "subset"))
  if is_same and run.sources().data.subset == sources.data.subset:
    return of_ancestors(sources, run)
  found = trained_on(run, sources)
  return found.own + found.ancestors


def without(prepared: Prepared, learned: Sequence[str]) -> Prepared:
  """Without the validation and test images that have one of these marks."""
  if not (known := set(learned)):
    return prepared
  splits, notes = dict(prepared.splits), list(prepared.notes)
  for split in _HELD_OUT:
    marks = of_split(prepared, split)
    splits[split] = [x for x in splits[split] if known.isdisjoint(marks[x.image_id])]
    if count := len(marks) - len(splits[split]):
      notes.append(
        f"{count:,} of the {len(marks):,} {split} images are left out, since these "
        "weights have been trained on them."
      )
      _log.warning("%s", notes[-1])
  emptied = tuple(x for x in _HELD_OUT if prepared.splits[x] and not splits[x])
  return dataclasses.replace(prepared, splits=splits, notes=notes, emptied=emptied)


def with_note_on_ancestors(
  prepared: Prepared, run: Workdir, sources: Sources
) -> Prepared:
  """A run begun in format 1 keeps its splits, even where its ancestors saw them."""
  if run.trained_on() or not run.sources().parent:
    return prepared
  try:
    known = set(trained_on(run, sources).ancestors)
  except UserError:  # The run must open whatever has become of its ancestors.
    return prepared
  marks = (x for split in _HELD_OUT for x in of_split(prepared, split).values())
  if not (count := sum(not known.isdisjoint(own) for own in marks)):
    return prepared
  note = (
    f"The run that this one started from was trained on {count:,} of its validation "
    "and test images, which flatters the scores. A new run leaves those out."
  )
  _log.warning("%s", note)
  return dataclasses.replace(prepared, notes=[*prepared.notes, note])


def _marks(file_name: str, captions: Sequence[str], *hashes: str) -> Iterator[str]:
  yield from (found[:12] for found in hashes if found)
  if coco_id := names.coco_id(file_name):
    yield digests.of_value(["coco", coco_id])[:12]
    return
  for caption in captions:
    letters = "".join(filter(str.isalnum, caption.casefold()))
    yield digests.of_value([names.stem(file_name).casefold(), letters])[:12]


def trained_on(run: Workdir, sources: Sources) -> TrainedOn:
  """What a run has learned from. Format version 1 kept no list, so it is worked out."""
  if found := run.trained_on():
    return found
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
  """The marks of a run's images, but for those that it is known to have held out."""
  fingerprints, marks, held_out = run.fingerprints(), {}, set()
  for fingerprint in fingerprints.values():
    for name, photo in fingerprint.inputs.items():
      file_name, image_id = photo_of_input(name)
      if image_id:
        marks[image_id] = [*_marks(file_name, (), photo)]
  used = set(marks)
  folders = data_dir, builders.data_dir(run.sources().data.dir)
  stores = (Store(builders.SgcapCaptions, x, fingerprints["captions"]) for x in folders)
  if store := next(
    (x for x in stores if (x.path / "dataset_info.json").exists()), None
  ):
    for image_id, image in store.read(list(used) or store.ids).items():
      more = _marks(image["file_name"], image["captions"])
      marks[image_id] = [*marks.get(image_id, ()), *more]
      held_out |= {image_id} if image["split"] in _HELD_OUT else set()
  elif not marks:  # Today's splits may not be the run's, so they do not count.
    try:
      images = Importer(run.sources()).images
    except UserError as error:
      raise UserError(
        f"{run.path} does not list the images that it was trained on, and its prepared "
        f"data are gone, so its captions must be read again. {error}"
      ) from error
    marks = {i: [*_marks(x["file_name"], x["captions"])] for i, x in images.items()}
  for split in _HELD_OUT:
    if (file := run.results(split) / results.CAPTIONS).exists():
      held_out |= set(coco.read_results(file))
  return {mark for i, own in marks.items() if i not in held_out for mark in own}
