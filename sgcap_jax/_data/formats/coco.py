"""COCO's caption annotations and its results format."""

from collections.abc import Mapping
from typing import Any

from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data.formats import fields
from sgcap_jax._data.records import CaptionedImage
from sgcap_jax._errors import UserError


def parse_captions(content: Any, path: Path) -> list[CaptionedImage]:
  """The images of `captions_val2014.json` and its like, given its parsed JSON."""
  captions = parse_references(content, path)
  images = []
  for position, image in enumerate(fields.field(content, "images", list, str(path))):
    where = f"{path}, images[{position}]"
    image_id = fields.identifier(image, "id", where)
    file_name = fields.field(image, "file_name", str, where)
    images.append(CaptionedImage(image_id, file_name, captions.pop(image_id, [])))
  if captions:
    raise UserError(
      f"{path} has captions for image {next(iter(captions))}, which its 'images' "
      "list lacks. Add the image or remove its captions."
    )
  return images


def parse_references(content: Any, path: Path) -> dict[str, list[str]]:
  """Captions by image id. Scoring needs no more of the file than this."""
  captions: dict[str, list[str]] = {}
  annotations = fields.field(content, "annotations", list, str(path))
  for position, annotation in enumerate(annotations):
    where = f"{path}, annotations[{position}]"
    image_id = fields.identifier(annotation, "image_id", where)
    captions.setdefault(image_id, []).append(
      fields.caption(annotation, "caption", where)
    )
  return captions


def read_results(path: Path) -> dict[str, str]:
  """One caption for each image id."""
  results: dict[str, str] = {}
  for position, result in enumerate(fields.entries(_files.read_json(path), str(path))):
    where = f"{path}, entry {position}"
    image_id = fields.identifier(result, "image_id", where)
    if image_id in results:
      raise UserError(f"{where} is a second caption for image {image_id}. Keep one.")
    results[image_id] = fields.caption(result, "caption", where)
  return results


def write_results(path: Path, results: Mapping[str, str]) -> None:
  entries = [
    {"image_id": int(image_id) if image_id.isdecimal() else image_id, "caption": text}
    for image_id, text in results.items()
  ]
  _files.write_json(path, entries)
