"""Finds the captioned image that another file's record is about."""

import collections
import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from sgcap_jax._data import digests, names
from sgcap_jax._data.records import AnnotatedImage

_log = logging.getLogger(__name__)
T = TypeVar("T")
Keys = dict[str, str | None]  # what a record calls its image, in each way of naming


def any_way(name: str) -> Keys:
  """For a file that follows the captions, in whichever way its maker chose."""
  plain = names.id_of_photo(name)
  return {
    "id": names.canonical_id(name),
    "path": plain,
    "COCO id": names.coco_id(name) or plain,
    "number or stem": names.canonical_id(names.stem(name)),
    "imgid": plain,
  }


def keys_of(image: AnnotatedImage) -> Keys:
  """Visual Genome's own ids are numbers too, and must never be taken for COCO's."""
  if image.has_any_id:
    return any_way(image.image_id)
  return {"COCO id": image.coco_id, "stem": image.stem}


class Join:
  """Of the captions store's records, by image id."""

  def __init__(self, images: Mapping[str, Mapping[str, Any]]) -> None:
    self._ids: dict[str, dict[str, str | None]] = collections.defaultdict(dict)
    for image_id, image in images.items():
      stem = names.stem(image["file_name"])
      for way, key in {
        "id": image_id,
        "path": names.id_of_photo(image["file_name"]),
        "COCO id": image["coco_id"],
        "stem": stem,
        "number or stem": names.canonical_id(stem),
        "imgid": image["imgid"],
      }.items():
        if key:  # A name that two images share finds neither.
          self._ids[way][key] = None if key in self._ids[way] else image_id

  @property
  def digest(self) -> str:
    return digests.of_value(self._ids)

  def lookup(self, keys: Keys) -> dict[str, str]:
    """The image that each way of naming leads to, if any."""
    found = ((way, self._ids.get(way, {}).get(key or "")) for way, key in keys.items())
    return {way: image_id for way, image_id in found if image_id}

  def match(self, records: Iterable[tuple[Keys, T]], what: str) -> dict[str, list[T]]:
    """Each image's records, by the one way that finds most. The first wins a tie."""
    ways: dict[str, dict[str, list[T]]] = {}
    for keys, record in records:
      found = self.lookup(keys)
      for way in keys:
        joined = ways.setdefault(way, {})
        if way in found:
          joined.setdefault(found[way], []).append(record)
    if not any(ways.values()):
      return {}
    best = max(ways, key=lambda way: len(ways[way]))
    _log.info("Joined %s to %d images by their %s.", what, len(ways[best]), best)
    return ways[best]
