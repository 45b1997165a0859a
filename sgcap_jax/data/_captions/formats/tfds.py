"""TFDS's `coco_captions`, which is known by its `dataset_info.json`."""

import re

from sgcap_jax.data._captions.formats.source import Source
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._io import fields
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

_FOLDER_IN_NAME = re.compile(r"COCO_([a-z]+\d{4})_")


def detect(source: Source) -> bool:
  return tfds_coco.is_info(source.path)


def read(source: Source, issues: DataIssues) -> list[CaptionedImage]:
  """Reads the images as `dataset_coco.json` gives them, so `restval` is trained on."""
  images = []
  for example in tfds_coco.images(source.path):
    with issues.record(image_id := str(example.coco_id)):
      where, row = example.where, example._asdict()
      folder = _FOLDER_IN_NAME.match(name := fields.name(row, "name", where))
      image = CaptionedImage(
        image_id,
        f"{folder[1]}/{name}" if folder else name,
        [fields.caption({"text": text}, "text", where) for text in example.captions],
        where,
        fields.split(row, "split", where),
        coco_id=image_id,
        has_own_id=True,
      )
      images.append(image)
  return images
