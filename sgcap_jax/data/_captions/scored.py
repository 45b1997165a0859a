"""Reads the results and the references that `score` is given."""

import logging
from collections.abc import Mapping, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions import caption_formats, cleaning, splits
from sgcap_jax.data._captions.formats import coco, columns, rows
from sgcap_jax.data._captions.formats.source import Source
from sgcap_jax.data._io import fields, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

_log = logging.getLogger(__name__)


class References(dict[str, list[str]]):
  """Captions by image id.

  Attributes:
    left_out: the images whose captions were all flagged, or placeholders.
    file_names: by image id, where the file gives them.
  """

  def __init__(self, images: Sequence[CaptionedImage], left_out: set[str]) -> None:
    super().__init__((x.image_id, x.captions) for x in images if x.captions)
    self.left_out = left_out
    self.file_names = {x.image_id: x.file_name for x in images if x.file_name}


def read_references(path: Path) -> References:
  source, issues = Source(path, columns.REFERENCES), DataIssues()
  content = source.json
  if isinstance(content, dict) and _has_coco_entries(content.get("annotations")):
    images = _of_coco(content, path, issues)
  else:
    images = splits.distinct(caption_formats.read(source, issues), issues)
  had_some = {image.image_id for image in images if image.captions}
  cleaning.drop_placeholders(images, issues)
  emptied = {image.image_id for image in images if not image.captions}
  found = References(
    images, emptied if coco.FLAGGED in issues.handled else emptied & had_some
  )
  for what, kind in issues.handled.items():
    if what.endswith("left out"):
      _log.warning("%d %s (first: %s).", kind["count"], what, kind["first"][0])
  if not found:
    raise UserError(f"There are no captions in {path}.")
  return found


def read_results(path: Path) -> dict[str, str]:
  """One caption for each image id or file name."""
  source = Source(path, columns.RESULTS)
  content = source.json
  if isinstance(content, dict) and _has_coco_entries(content.get("annotations")):
    content = content["annotations"]
  elif isinstance(content, dict) and content.keys() >= {"file", "caption"}:
    source.json = [content]  # The one line that `sgcap caption` prints of one file.
  if _has_coco_entries(content) or content in ([], {}):
    return coco.parse_results(content, path)
  results, issues = {}, DataIssues()
  images = splits.distinct(caption_formats.read(source, issues), issues)
  if rows.FAILED in issues.handled:
    failed = [image.file_name for image in images if not image.captions]
    _log.warning("%s has an error for %s: not scored.", path.name, some(failed))
    images = [image for image in images if image.captions]
  for image in images:
    if len(image.captions) != 1:
      raise UserError(
        f"{image.where}: image {image.image_id} has {len(image.captions)} captions in "
        f"{path.name}. Results have one for each image."
      )
    results[image.image_id] = image.captions[0]
  if not results:
    raise UserError(f"There are no captions in {path}.")
  return results


def by_reference_ids(
  results: Mapping[str, str], references: Mapping[str, Sequence[str]]
) -> dict[str, str]:
  """Gives results the references' ids, from an id, a file name or a COCO id."""
  left_out, files = set(), {}
  if isinstance(references, References):
    left_out, files = references.left_out, references.file_names
  known = references.keys() | left_out
  of_coco = {names.coco_id(i): i for i in known}
  by_path = names.ByPath((files.get(i, i), i) for i in known - results.keys())
  found = {}
  for given, caption in results.items():
    ways = [given, names.id_of_photo(given), of_coco.get(given), names.coco_id(given)]
    if (
      given not in known
      and not given.isdecimal()
      and len(alike := by_path.named(given)) == 1
    ):
      ways.insert(1, alike[0])
    if (image_id := next((x for x in ways if x and x in known), given)) in found:
      raise UserError(f"There is a second caption for image {image_id}. Keep one.")
    found[image_id] = caption
  if unscored := [image_id for image_id in found if image_id in left_out]:
    _log.warning("No reference is left for images %s: not scored.", some(unscored))
  return {i: caption for i, caption in found.items() if i not in left_out}


def _has_coco_entries(value: object) -> bool:
  """Whether entries are COCO's, with no other column that could be the caption."""
  first = value[0] if isinstance(value, list) and value else None
  if not isinstance(first, dict) or not first.keys() >= {"image_id", "caption"}:
    return False
  keys = tuple(first)
  is_text = not isinstance(first["caption"], list)
  return is_text and columns.RESULTS.roles(keys)["caption"] == [keys.index("caption")]


def _of_coco(
  content: dict[str, object], path: Path, issues: DataIssues
) -> list[CaptionedImage]:
  """Reads COCO's references. Scoring needs no list of images, so none is checked."""
  files, listed = {}, content.get("images")
  for entry in listed if isinstance(listed, list) else ():
    with DataIssues(skips=True).record():
      files[fields.identifier(entry, "id", "")] = fields.name(entry, "file_name", "")
  found = coco.parse_references(content, path, issues, coco.FLAGS)
  return [
    CaptionedImage(i, files.get(i, ""), x, f"{path}, image {i}")
    for i, x in found.items()
  ]
