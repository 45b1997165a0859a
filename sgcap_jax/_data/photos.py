"""Finds photographs on disk and reads their pixels."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sgcap_jax._data.formats import visual_genome
from sgcap_jax._errors import UserError, some

_COCO_FOLDERS = ("train2014", "val2014", "train2017", "val2017", "")


def locate(root: Path, file_names: Mapping[str, str]) -> dict[str, Path]:
  """Each image's photograph: by its COCO name, else by its Visual Genome id."""
  folders = [root / top / sub for top in ("", "images") for sub in _COCO_FOLDERS]
  folders = [folder for folder in folders if folder.is_dir()]
  found = {}
  for image_id, name in file_names.items():
    paths = (folder / n for n in (name, Path(name).name) for folder in folders)
    if path := next(filter(Path.is_file, paths), None):
      found[image_id] = path

  image_data = root / visual_genome.IMAGE_DATA
  if len(found) < len(file_names) and image_data.is_file():
    for genome_id, image in visual_genome.read_image_data(image_data).items():
      for folder in visual_genome.PHOTO_FOLDERS:
        path = root / folder / f"{genome_id}.jpg"
        if image["coco_id"] in file_names and path.is_file():
          found.setdefault(image["coco_id"], path)

  if missing := [
    name for image_id, name in file_names.items() if image_id not in found
  ]:
    raise UserError(
      f"{len(missing):,} of {len(file_names):,} photographs are not under {root}: "
      f"{some(missing)}. Put them in train2014/, val2014/ or images/ there, or set "
      "regions.source=none to train on graphs alone."
    )
  return {image_id: found[image_id] for image_id in file_names}


def read(path: Path, size: int) -> np.ndarray:
  """The upright photograph, squashed to [size, size, 3] bytes, on white."""
  try:
    with Image.open(path) as stored:
      image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
      image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
      white = Image.new("RGBA", image.size, "white")
      image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
  except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
    raise UserError(
      f"Cannot read the photograph {path}: {error}. Replace it and run again; "
      "the features computed so far are kept."
    ) from error
  return np.asarray(image)
