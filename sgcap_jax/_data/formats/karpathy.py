"""Karpathy and Fei-Fei's splits: `dataset_coco.json`, or lists of images."""

import re
from typing import Any

from etils.epath import Path

from sgcap_jax._data.formats import fields
from sgcap_jax._data.records import CaptionedImage
from sgcap_jax._errors import UserError, check_choice

_SPLITS = {"train": "train", "restval": "train", "val": "val", "test": "test"}
# "val2014/COCO_val2014_000000000042.jpg 42", or either half of that.
_LIST_LINE = re.compile(
  r"(?:.*?(?P<in_name>\d+)\.(?:jpe?g|png))?[\s,;]*(?P<id>\d+)?", re.IGNORECASE
)


def is_dataset(content: Any) -> bool:
  """Tells Karpathy's layout from COCO's, which keeps captions in 'annotations'."""
  images = content.get("images") if isinstance(content, dict) else None
  first = images[0] if isinstance(images, list) and images else None
  return isinstance(first, dict) and "sentences" in first


def parse_dataset(content: Any, path: Path) -> list[CaptionedImage]:
  """The images of `dataset_coco.json`, with `restval` among the training ones."""
  images = []
  for position, image in enumerate(fields.field(content, "images", list, str(path))):
    where = f"{path}, images[{position}]"
    split = fields.field(image, "split", str, where).strip().lower()
    check_choice(f"{where}: 'split'", split, _SPLITS)
    file_name = fields.field(image, "filename", str, where)
    if "filepath" in image:
      file_name = str(Path(fields.field(image, "filepath", str, where), file_name))
    sentences = fields.field(image, "sentences", list, where)
    captions = [fields.caption(sentence, "raw", where) for sentence in sentences]
    image_id = fields.identifier(image, "cocoid", where)
    images.append(CaptionedImage(image_id, file_name, captions, _SPLITS[split]))
  return images


def read_split_list(path: Path) -> list[str]:
  """The image ids of `karpathy_val_images.txt` and its like."""
  try:
    lines = path.read_bytes().decode("utf-8-sig").splitlines()
  except UnicodeDecodeError as error:
    raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
  ids = []
  for number, line in enumerate(lines, 1):
    match = _LIST_LINE.fullmatch(line.strip()) if len(line) < 1000 else None
    if match is None:
      raise UserError(
        f"{path}, line {number}: expected a photograph's name and its id, as in "
        f"'val2014/COCO_val2014_000000000042.jpg 42', but found {line!r:.80}."
      )
    if image_id := match["id"] or match["in_name"]:
      ids.append(fields.canonical_id(image_id))
  if not ids:
    raise UserError(f"{path} lists no images.")
  return ids
