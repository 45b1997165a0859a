"""What the formats of scene graphs have in common."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._io.names import parse_split_name, split_of_word
from sgcap_jax.data._records import AnnotatedImage, Annotations

# Given a photograph's name and a place for messages; None if the image is not needed.
SizeOf = Callable[[str, str], Sequence[float] | None]


@dataclasses.dataclass(frozen=True)
class GraphFiles:
  format: str
  graphs: list[Path]
  beside: dict[str, Path] = dataclasses.field(default_factory=dict)  # by name

  def paths(self) -> list[Path]:
    return list(dict.fromkeys([*self.beside.values(), *self.graphs]))

  def by_name(self) -> dict[str, Path]:
    """The `paths`. Those that share a name have their folder's before it."""
    names = [path.name for path in self.paths()]
    return {
      path.name
      if names.count(path.name) == 1
      else f"{path.parent.name}/{path.name}": path
      for path in self.paths()
    }

  def splits(self) -> dict[Path, str | None]:
    """The splits that the folders or names of the `graphs` give, if several."""
    by_folder = {x: split_of_word(x.parent.name) for x in self.graphs}
    by_name = {x: parse_split_name(x.stem).split for x in self.graphs}
    several = (x for x in (by_folder, by_name) if len(set(x.values())) > 1)
    return next(several, dict.fromkeys(self.graphs))

  def with_beside(
    self,
    needed: Collection[str] = (),
    optional: Collection[str] = (),
    or_above: bool = False,
  ) -> "GraphFiles":
    """A copy with these files of the graphs' folder, or else of the one above it."""
    folder = self.graphs[0].parent
    places = [folder.parent, folder] if or_above else [folder]
    paths = (place / name for place in places for name in (*needed, *optional))
    beside = {path.name: path for path in paths if path.is_file()}
    if missing := [name for name in needed if name not in beside]:
      raise UserError(f"{places[0]} has {self.format} graphs but no {some(missing)}.")
    return dataclasses.replace(self, beside=self.beside | beside)


class Place:
  """The file or folder that a user has named."""

  def __init__(self, path: Path) -> None:
    self.path, self.is_file = path, path.is_file()
    self.suffix = path.suffix.lower() if self.is_file else ""

  @functools.cached_property
  def inside(self) -> list[Path]:
    """What is visible in the folder."""
    return [x for x in storage.children(self.path) if not x.name.startswith(".")]

  def named(self, *names: str) -> list[Path]:
    """The folder's files with these `names`, in their order."""
    return [x for name in names for x in self.inside if x.name == name]

  def ending(self, end: str) -> list[Path]:
    return [x for x in self.inside if x.name.lower().endswith(end)]

  def with_keys(self, *keys: str) -> list[Path]:
    """The file, if it is JSON whose first entry has these keys."""
    return [self.path] if self._keys.issuperset(keys) else []

  @functools.cached_property
  def _keys(self) -> set[str]:
    with contextlib.suppress(UserError):  # It is named if no format takes the file.
      return set(first_keys(self.path) if self.suffix == ".json" else ())
    return set()


def first_keys(path: Path) -> list[str]:
  """The keys of the first entry of a JSON list or object."""
  with contextlib.closing(streams.json_items(path)) as items:
    _, entry = next(items)
  return list(entry) if isinstance(entry, dict) else []


@dataclasses.dataclass(frozen=True)
class GraphFormat:
  """A row of `graph_files.FORMATS`.

  Attributes:
    name: for messages, and in `GraphFiles`.
    detect: the files of graphs in this format at a place, if any.
    read: where the format allows, the images are read as they are asked for.
    complete: adds the files that lie beside the graphs and explain them.
    for_parsers: if people drew the graphs and their boxes, the files to ask for.
    has_boxes: or else each object gets the whole image.
    attributes_in: the name of a file beside the graphs that may have their attributes.
  """

  name: str
  detect: Callable[[Place], list[Path]]
  read: Callable[[GraphFiles, DataIssues, SizeOf], Annotations]
  complete: Callable[[GraphFiles], GraphFiles] = lambda files: files
  for_parsers: str | None = None
  has_boxes: bool = True
  attributes_in: str | None = None


@dataclasses.dataclass
class PlacedImage(AnnotatedImage):
  """An image whose format says where its photograph lies, and draws on it upright."""

  folders: Sequence[Path] = ()  # The first that has `photo` holds it.
  photo: str = ""
  size: Sequence[float] = ()  # of the frame in which the boxes were drawn
