"""Reads COCO captions in three formats: official JSON, Karpathy's JSON and TFDS."""

import re
from collections.abc import Mapping

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions.formats import rows
from sgcap_jax.data._captions.formats.columns import CaptionSource
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._io import fields, names, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage, Json

_FLAGS = ("is_precanned", "is_rejected")  # VizWiz's flags for unusable captions
_FOLDER_IN_NAME = re.compile(r"COCO_([a-z]+\d{4})_")
# Karpathy's lists have lines like "val2014/COCO_val2014_000000000042.jpg 42".
_LIST_LINE = re.compile(
  r"(?:.*?(?<!\d)(?P<in_name>\d+)\.(?:jpe?g|png))?[\s,;]*(?P<id>\d+)?", re.IGNORECASE
)


def is_annotations(source: CaptionSource) -> bool:
  content = source.json
  if not isinstance(content, dict) or "images" not in content:
    return False
  annotations = content.get("annotations")
  entries = annotations[:50] if isinstance(annotations, list) else []
  return any(isinstance(entry, dict) and "caption" in entry for entry in entries)


def read_annotations(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  """Reads a file like `captions_val2014.json`, whose images may each have a `split`."""
  path, images = source.path, []
  captions = parse_annotations(source.json, path, issues)
  for where, entry in fields.rows(source.json, "images", path):
    with issues.record():
      image = _parse_image(entry, where)
      image.captions = captions.pop(image.image_id, [])
      with issues.record(image.image_id):
        if entry.get("split") not in (None, ""):
          image.split = fields.split(entry, "split", image.where)
        images.append(image)
  for image_id in captions:
    why = f"{path} has captions for image {image_id}, which its 'images' list lacks."
    issues.refuse(f"{why} Add the image or remove its captions.", image_id)
  return images


def parse_annotations(
  content: Json, path: Path, issues: DataIssues
) -> dict[str, list[str]]:
  """Groups captions by image id, dropping those flagged as precanned or rejected."""
  captions: dict[str, list[str]] = {}
  for where, annotation in fields.rows(content, "annotations", path):
    with issues.record():
      image_id = fields.identifier(annotation, "image_id", where)
      if any(fields.is_true(annotation.get(x), x, where) for x in _FLAGS):
        issues.note(rows.FLAGGED, where)
        captions.setdefault(image_id, [])
      else:
        text = fields.caption(annotation, "caption", where)
        captions.setdefault(image_id, []).append(text)
  return captions


def read_image_list(path: Path) -> list[CaptionedImage]:
  """Reads images without captions, as in `image_info_test2014.json`."""
  entries = fields.get(storage.read_json(path), "images", str(path))
  images: dict[str, CaptionedImage] = {}
  for position, entry in enumerate(fields.entries(entries, f"{path}: 'images'")):
    image = _parse_image(entry, f"{path}, images[{position}]")
    if images.setdefault(image.image_id, image) is not image:
      raise UserError(f"{image.where} repeats image {image.image_id}. Keep one.")
  return list(images.values())


def _parse_image(entry: Json, where: str) -> CaptionedImage:
  image_id = fields.identifier(entry, "id", where)
  file_name = fields.name(entry, "file_name", where)
  size = fields.size(entry, where) if entry.get("width") else None
  return CaptionedImage(
    image_id, file_name, [], where, size=size, coco_id=image_id, has_own_id=True
  )


def is_karpathy(source: CaptionSource) -> bool:
  images = source.json.get("images") if isinstance(source.json, dict) else None
  first = images[0] if isinstance(images, list) and images else None
  return isinstance(first, dict) and "sentences" in first


def read_karpathy(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  """Reads a file like `dataset_coco.json`.

  An image's id is its `cocoid` if the file has those, or else comes from its file name.
  """
  entries, images = list(fields.rows(source.json, "images", source.path)), []
  is_coco = any(isinstance(entry, dict) and "cocoid" in entry for _, entry in entries)
  for where, entry in entries:
    with issues.record():
      split = fields.split(entry, "split", where)
      file_name = fields.name(entry, "filename", where)
      image = CaptionedImage(names.id_of_photo(file_name), file_name, [], where, split)
      if entry.get("filepath"):
        image.file_name = f"{fields.name(entry, 'filepath', where)}/{file_name}"
      sentences = fields.field(entry, "sentences", list, where)
      image.captions = [fields.caption(x, "raw", where) for x in sentences]
      if is_coco:  # No other file refers to COCO's images by imgid, so it is dropped.
        image.image_id = image.coco_id = fields.identifier(entry, "cocoid", where)
        image.has_own_id = True
      elif "imgid" in entry:
        image.imgid = fields.identifier(entry, "imgid", where)
      images.append(image)
  return images


def read_karpathy_list(path: Path) -> list[str]:
  """Reads the image ids in a file like `karpathy_val_images.txt`."""
  ids = []
  for where, line in streams.placed_lines(path):
    if len(line) >= 1000 or not (match := _LIST_LINE.fullmatch(line.strip())):
      raise UserError(
        f"{where}: expected a photograph's name and its id, as in "
        f"'val2014/COCO_val2014_000000000042.jpg 42', but found {line!r:.80}."
      )
    if image_id := match["id"] or match["in_name"]:
      ids.append(names.canonical_id(image_id))
  if not ids:
    raise UserError(f"{path} lists no images.")
  return ids


def read_tfds(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  """Reads TFDS's `coco_captions`, with the same result as `dataset_coco.json` gives."""
  images = []
  for example in tfds_coco.images(source.path):
    with issues.record(image_id := str(example.coco_id)):
      where, row = example.where, example._asdict()
      file_name = fields.name(row, "name", where)
      if match := _FOLDER_IN_NAME.match(file_name):
        file_name = f"{match[1]}/{file_name}"
      texts = [fields.caption({"text": x}, "text", where) for x in example.captions]
      image = CaptionedImage(image_id, file_name, texts, where, has_own_id=True)
      image.split, image.coco_id = fields.split(row, "split", where), image_id
      images.append(image)
  return images


def read_results(path: Path) -> dict[str, str]:
  return parse_results(storage.read_json(path), path)


def parse_results(content: object, path: Path) -> dict[str, str]:
  """Parses COCO's results format into one caption for each image id."""
  results: dict[str, str] = {}
  for position, result in enumerate(fields.entries(content, str(path))):
    where = f"{path}, entry {position}"
    if (image_id := fields.identifier(result, "image_id", where)) in results:
      raise UserError(f"{where} is a second caption for image {image_id}. Keep one.")
    results[image_id] = fields.caption(result, "caption", where)
  return results


def result_entries(results: Mapping[str, str]) -> list[dict[str, int | str]]:
  return [{"image_id": json_id(i), "caption": text} for i, text in results.items()]


def json_id(image_id: str) -> int | str:
  """Converts a numeric id to int, as COCO's tools expect, unless it is too long."""
  is_number = image_id.isascii() and image_id.isdecimal() and len(image_id) < 16
  return int(image_id) if is_number else image_id
