"""Recognises an image across data sets, to detect overlap of training and test data.

An image's *identifiers* are its COCO id, its name and the hashes of its photograph. Two
images with any identifier in common are the same. A captioner stores identifiers as
short hashes, so that `trained_on.json` names no file. A parser stores them as text.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from etils.epath import Path

from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io import names
from sgcap_jax.data._records import AnnotatedImage, Record
from sgcap_jax.data._store import digests

Identifiers = dict[str, set[str]]  # by image id
PHOTO = "photo "  # prefixes a photograph's hash in a parser's image identifiers
_HASH_LENGTH = 12


def shared(images: Identifiers, known: Iterable[str]) -> set[str]:
  """Returns the ids of the images that have one of the known identifiers."""
  known = set(known)
  return {i for i, identifiers in images.items() if not known.isdisjoint(identifiers)}


def joined(images: Identifiers, ids: Collection[str] | None = None) -> list[str]:
  """Returns the sorted identifiers of the images in `ids`, by default all images."""
  return sorted({x for i in (images if ids is None else ids) for x in images[i]})


def for_captioner(file_name: str, captions: Sequence[str], *hashes: str) -> set[str]:
  """Returns an image's identifiers, as the short hashes that a captioner stores.

  They are the photograph's `hashes` and a hash of its COCO id. An image without a COCO
  id gets one hash per caption instead, made from the caption and the file name.
  """
  if coco_id := names.coco_id(file_name):
    keys = [["coco", coco_id]]
  else:
    letters = ("".join(filter(str.isalnum, text.casefold())) for text in captions)
    keys = [[names.stem(file_name).casefold(), text] for text in letters]
  return {x[:_HASH_LENGTH] for x in (*hashes, *map(digests.of_value, keys)) if x}


def identify_captioned(
  images: Mapping[str, Record], root: Path, data_dir: Path
) -> Identifiers:
  """Returns each captioned image's ids and hashes, as a parser records its own."""
  # A COCO image's id is not used as a name, since Visual Genome may have the same
  # number for a different image.
  named = {
    i: (x["coco_id"], [names.stem(x["file_name"]), *([] if x["coco_id"] else [i])])
    for i, x in images.items()
  }
  return _for_parser(named, photo_files.search(root, images, data_dir)[0], data_dir)


def identify_annotated(
  images: Iterable[AnnotatedImage], photos: Mapping[str, Path], data_dir: Path
) -> Identifiers:
  """Returns the identifiers (COCO id, names, file hash) of each annotated image."""
  named = {x.image_id: (x.coco_id, [x.stem, x.image_id]) for x in images}
  return _for_parser(named, photos, data_dir)


def _for_parser(
  images: Mapping[str, tuple[str | None, list[str]]],
  photos: Mapping[str, Path],
  data_dir: Path,
) -> Identifiers:
  """Returns a set of identifiers per image: its COCO id, names and file hash."""
  identifiers = {
    i: {
      *filter(None, [coco_id]),
      *(f"name {names.clean_path(x).casefold()}" for x in called),
    }
    for i, (coco_id, called) in images.items()
  }
  hashes = digests.of_many(list(photos.values()), data_dir)
  for image_id, photo_hash in zip(photos, hashes, strict=True):
    identifiers[image_id].add(PHOTO + photo_hash)
  return identifiers
