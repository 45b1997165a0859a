"""Matches lists such as `train.txt`, or one `splits.json`, to the captioned images."""

import dataclasses
from collections.abc import Mapping, Sequence

from etils.epath import Path

from sgcap_jax._errors import some
from sgcap_jax.data._captions import list_entries
from sgcap_jax.data._captions.formats.source import Source
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

Lists = Mapping[Path, str | None]  # each file's split; None if each entry gives its own


@dataclasses.dataclass
class Listed:
  """Each image's split and the place that gives it, by image id."""

  splits: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
  refused: set[str] = dataclasses.field(default_factory=set)
  first: str = ""  # the first entry, for a message


class ImagesByName:
  """Finds the images that a list's entry may mean, by id or by file name."""

  def __init__(self, images: Sequence[CaptionedImage]) -> None:
    self._by_id = {image.image_id: image for image in images}
    self._by_path = names.ByPath((image.file_name, image) for image in images)

  def named(self, name: str) -> list[CaptionedImage]:
    """The images of a name, which may follow a number or come before a label."""
    word = name.rpartition(" ")[2] if names.has_suffix(name) else name.partition(" ")[0]
    return self._exactly(name) or self._exactly(word.strip("[]'\""))

  def _exactly(self, name: str) -> list[CaptionedImage]:
    image = self._by_id.get(names.canonical_id(name))
    if image and not names.has_suffix(name):
      return [image]
    return self._by_path.named(name) or self._by_path.named(names.without_suffix(name))


def read(lists: Lists, images: Sequence[CaptionedImage], issues: DataIssues) -> Listed:
  listed, by_name = Listed(), ImagesByName(images)
  by_folder = names.splits_of_paths({x.image_id: x.file_name for x in images})
  entries = (
    (x, lists[path]) for path in lists for x in list_entries.read(path, issues)
  )
  for entry, of_file in entries:
    where, name = entry.where, entry.name
    if not (split := of_file or entry.split):
      issues.refuse(f"{where} gives {name} no split. Add train, val or test after it.")
      continue
    listed.first = listed.first or f"{where} lists {name}"
    if not (alike := by_name.named(name)):
      issues.note(f"images in the {split} list without captions: left out", where)
      continue
    alike = [x for x in alike if by_folder[x.image_id] == split] or alike
    first = listed.splits.setdefault(image_id := alike[0].image_id, (split, where))
    if len(alike) > 1:
      files = some([image.file_name for image in alike])
      why = f"{where}: {name} could be any of {files}. Give its folder too."
    elif first[0] != split:
      why = f"Image {image_id} is in both {first[1]} and {where}. Keep it in one."
    else:
      continue
    issues.refuse(why, image_id)
    listed.refused |= {image.image_id for image in alike}
  return listed


def are_inside(path: Path) -> bool:
  """Whether a JSON file of captions also lists the images of each split."""
  content = Source(path).json
  return isinstance(content, dict) and any(list_entries.of_json(content, str(path)))
