"""Matches entries in feature and graph files to the images in the caption files.

An entry may identify its image by id, file name, file stem, COCO id, or the `imgid` of
Karpathy's split files. Each of these is a kind of key.
"""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import TypeVar

from sgcap_jax._errors import UserError
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Record
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
T = TypeVar("T")
Keys = dict[str, str | None]  # an image's identifiers, such as {"coco_id": "42"}
# A second kind of key (say, file name) is checked for conflicts with the best kind if
# it matches more than this fraction as many images.
_RIVAL_SHARE = 0.5
_JOIN_BY = {"stem": "file_name"}  # join_by=file_name also matches by file stem.


def keys_of_name(name: str, file_name: str | None = None) -> Keys:
  """Returns `name` read as each kind of identifier: id, file name, COCO id, imgid."""
  plain = names.id_of_photo(name)
  return {
    "id": names.canonical_id(name),
    "file_name": file_name or name,
    "coco_id": names.coco_id(name) or plain,
    "imgid": plain,
  }


def keys_of(image: AnnotatedImage) -> Keys:
  """Returns the identifiers by which a graph's image can be matched to its captions.

  A Visual Genome id is left out, since it could be mistaken for a COCO id.
  """
  if image.has_any_id:
    return keys_of_name(image.image_id, image.file_name)
  if image.file_name:
    return {"coco_id": image.coco_id, "file_name": image.file_name}
  return {"coco_id": image.coco_id, "stem": image.stem}


class Join:
  """Looks up captioned images by any kind of key: id, COCO id, file name or imgid."""

  def __init__(self, images: Mapping[str, Record]) -> None:
    self._ids: dict[str, dict[str, str | None]] = {}
    self._files = {i: image["file_name"] for i, image in images.items()}
    for image_id, image in images.items():
      name = image["file_name"]
      # A file name that is a bare number may be a COCO id.
      bare = names.canonical_id(name) if name.isdecimal() else None
      for way, key in {
        "id": image_id,
        "coco_id": image["coco_id"] or bare,
        "stem": names.stem(name),
        "imgid": image["imgid"],
      }.items():
        known = self._ids.setdefault(way, {})
        if key:  # A key shared by two images is ambiguous, so it maps to None.
          known[key] = None if key in known else image_id

  @functools.cached_property
  def _by_path(self) -> names.ByPath[str]:
    return names.ByPath((name, i) for i, name in self._files.items())

  @property
  def digest(self) -> str:
    return digests.of_value([self._ids, self._files])

  def lookup(self, keys: Keys) -> dict[str, str]:
    """Maps each kind of key in `keys` to the id of the image it matches, if any."""
    results = ((way, self._find(way, key)) for way, key in keys.items() if key)
    return {way: image_id for way, image_id in results if image_id}

  def _find(self, way: str, key: str) -> str | None:
    if way != "file_name":
      return self._ids[way].get(key)
    alike = self._by_path.named(key) or self._by_path.named(names.without_suffix(key))
    if len(alike) != 1:
      return None
    # Do not match Visual Genome's 7.jpg to COCO's 000000000007.jpg, another image.
    is_other = names.has_suffix(key) and not names.coco_id(key)
    return None if is_other and names.coco_id(self._files[alike[0]]) else alike[0]

  def match(
    self, records: Iterable[tuple[Keys, T]], what: str, join_by: str = "auto"
  ) -> dict[str, list[T]]:
    """Groups `records` by the id of the captioned image that their keys match.

    All are matched by the same kind of key, `join_by`. "auto" picks the kind that
    matches the most images. `what` is "regions" or "graphs", for messages.
    """
    ways: dict[str, dict[str, list[T]]] = {}
    has_other_imgids = False
    for keys, record in records:
      matches = self.lookup(keys)
      has_other_imgids |= "imgid" not in matches
      for way in keys:
        if join_by in ("auto", _JOIN_BY.get(way, way)):
          joined = ways.setdefault(way, {})
          if way in matches:
            joined.setdefault(matches[way], []).append(record)
    if not any(ways.values()):
      return {}
    best = max(ways, key=lambda way: len(ways[way]))
    _check_agree(ways, best, what)
    if best == "imgid" and has_other_imgids and join_by == "auto":
      raise UserError(
        f"The {what} seem to go by Karpathy's imgid, but have numbers that the "
        "captions lack, so they may be of another data set. If they are not, set "
        f"--config.{what}.join_by=imgid."
      )
    _log.info("Joined %s to %d images by their %s.", what, len(ways[best]), best)
    return ways[best]


def richest(
  image_id: str, candidates: list[AnnotatedImage], issues: DataIssues
) -> AnnotatedImage | None:
  """Returns the graph with the most relations among one image's `candidates`.

  Visual Genome lists some COCO images twice, so such duplicates are allowed. Any other
  duplicate is reported as an error.
  """
  if not (usable := [image for image in candidates if image.graph]):
    why = f"Image {image_id} has only a bad graph, in {candidates[0].where}."
    issues.refuse(why, image_id)
    return None
  best = max(usable, key=lambda image: len(image.graph.predicates))
  for image in (other for other in usable if other is not best):
    if image.has_any_id or not image.coco_id:
      issues.refuse(f"{image.where} and {best.where} both show image {image_id}.")
    else:
      issues.note("second graphs of one COCO image: left out", image.where)
  return best


def _check_agree(
  ways: Mapping[str, Mapping[str, list[T]]], best: str, what: str
) -> None:
  """Raises if two kinds of key, such as id and file name, match different images."""
  owners = {id(record): i for i, records in ways[best].items() for record in records}
  for way in (way for way in ways if len(ways[way]) > _RIVAL_SHARE * len(ways[best])):
    for image_id, records in ways[way].items():
      by_best = {owners.get(id(record)) for record in records}
      lacks_own = image_id in ways[best] and image_id not in by_best
      if by_best - {image_id, None} or lacks_own:
        a, b = (_JOIN_BY.get(x, x) for x in (best, way))
        raise UserError(
          f"The {what} fit the captions by their {a} and by their {b}, and the two "
          f"disagree on image {image_id}. Choose one: --config.{what}.join_by={a}, or "
          f"={b}."
        )
