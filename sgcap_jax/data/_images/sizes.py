"""The sizes of images, for files that give boxes in pixels and no size."""

import contextlib

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax.data._captions import caption_files, captions
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._store import digests

Sizes = dict[str, list[float]]


def known(images: photo_files.Images, root: Path | None, data_dir: Path) -> Sizes:
  """Sizes from the captions' file, else COCO's annotations, else the photographs."""
  sizes = {
    i: image["size"].tolist() for i, image in images.items() if len(image["size"])
  }
  if len(sizes) < len(images) and (files := caption_files.coco_annotations(root)):
    key = ["sizes", digests.of_files(files, data_dir)]
    of_coco = digests.remembered(data_dir, key, lambda: _annotated(files))
    found = ((i, of_coco.get(image["coco_id"])) for i, image in images.items())
    sizes = {image_id: size for image_id, size in found if size} | sizes
  if root and (others := {i: x for i, x in images.items() if i not in sizes}):
    paths, _ = photo_files.search(root, others, data_dir)
    key = ["sizes", list(paths), digests.of_many(list(paths.values()), data_dir)]
    sizes |= digests.remembered(data_dir, key, lambda: measured(paths))
  return sizes


def of_image(sizes: Sizes, image_id: str, where: str) -> list[float]:
  if image_id not in sizes:
    raise UserError(
      f"{where} has boxes in pixels, but the size of image {image_id} is not known. "
      "Put its photograph or COCO's annotations/ under data.root, or give a table of "
      "captions the columns width and height. A photograph that its EXIF tag turns "
      "does not say which of its two sizes the boxes are in."
    )
  return sizes[image_id]


def _annotated(files: list[Path]) -> Sizes:
  images = (
    x for file in files for x in captions.read_images(file, DataIssues(skips=True))
  )
  return {image.image_id: image.size for image in images if image.size}


def measured(paths: dict[str, Path]) -> Sizes:
  """The sizes of those photographs that can be read, and that no EXIF tag turns."""
  sizes = {}
  for image_id, path in paths.items():
    with contextlib.suppress(UserError):  # `of_image` names it, if it is needed.
      if not photos.lies_on_its_side(path):
        sizes[image_id] = photos.stored_size(path)
  return sizes
