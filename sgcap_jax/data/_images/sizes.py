"""Finds the sizes of images, for files that give boxes in pixels but no size."""

import contextlib

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax.data._captions import caption_files, captions
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._store import digests

Sizes = dict[str, list[float]]


def known(images: photo_files.Images, root: Path | None, data_dir: Path) -> Sizes:
  """Returns (width, height) by image id, for the images whose size can be found.

  Sizes come from the caption files, else COCO's annotation files, else the photographs.
  """
  sizes = {i: x["size"].tolist() for i, x in images.items() if len(x["size"])}
  if len(sizes) < len(images) and (files := caption_files.coco_annotations(root)):
    key = ["sizes", digests.of_files(files, data_dir)]
    by_coco_id = digests.remembered(data_dir, key, lambda: _read_annotated_sizes(files))
    listed = ((i, by_coco_id.get(image["coco_id"])) for i, image in images.items())
    sizes = {image_id: size for image_id, size in listed if size} | sizes
  if root and (others := {i: x for i, x in images.items() if i not in sizes}):
    paths, _ = photo_files.search(root, others, data_dir)
    key = ["sizes", list(paths), digests.of_many(list(paths.values()), data_dir)]
    sizes |= digests.remembered(data_dir, key, lambda: measured(paths))
  return sizes


def look_up(sizes: Sizes, image_id: str, where: str) -> list[float]:
  if image_id not in sizes:
    raise UserError(
      f"{where} has boxes in pixels, but the size of image {image_id} is not known. "
      "Put its photograph or COCO's annotations/ under data.root, or give a table of "
      "captions the columns width and height. A photograph that its EXIF tag turns "
      "gives no size, since its boxes may be from before or after the turn."
    )
  return sizes[image_id]


def _read_annotated_sizes(files: list[Path]) -> Sizes:
  images = (x for y in files for x in captions.read_images(y, DataIssues(skips=True)))
  return {image.image_id: image.size for image in images if image.size}


def measured(paths: dict[str, Path]) -> Sizes:
  """Reads each photograph's (width, height), by image id.

  A photograph that EXIF rotates by 90 degrees is left out, since its boxes could have
  been drawn before or after the rotation.
  """
  sizes = {}
  for image_id, path in paths.items():
    with contextlib.suppress(UserError):  # `look_up` reports a missing size later.
      if not photos.lies_on_its_side(path):
        sizes[image_id] = photos.stored_size(path)
  return sizes
