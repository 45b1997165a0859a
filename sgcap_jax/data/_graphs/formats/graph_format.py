"""The base class of the formats of scene graphs, and the files that one reads."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ClassVar

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._io.names import parse_split_name, split_of_word
from sgcap_jax.data._records import AnnotatedImage

# This maps a photograph's name, and a location for error messages, to the photograph's
# width and height, or to None if the run does not need that image.
SizeOf = Callable[[str, str], Sequence[float] | None]


@dataclasses.dataclass(frozen=True)
class GraphFiles:
  """One set of graphs: their files, and the side files `beside` them, by name."""

  format: str
  graphs: list[Path]
  beside: dict[str, Path] = dataclasses.field(default_factory=dict)

  def paths(self) -> list[Path]:
    return list(dict.fromkeys([*self.beside.values(), *self.graphs]))

  def by_name(self) -> dict[str, Path]:
    """Returns all the files by name, or by "folder/name" where two share a name."""
    names = [path.name for path in self.paths()]
    return {
      x.name if names.count(x.name) == 1 else f"{x.parent.name}/{x.name}": x
      for x in self.paths()
    }

  def splits(self) -> dict[Path, str | None]:
    """Returns each graph file's split, if their folders or names give several."""
    by_folder = {x: split_of_word(x.parent.name) for x in self.graphs}
    by_name = {x: parse_split_name(x.stem).split for x in self.graphs}
    several = (x for x in (by_folder, by_name) if len(set(x.values())) > 1)
    return next(several, dict.fromkeys(self.graphs))

  def with_beside(
    self, needed: Collection[str], optional: Collection[str], or_above: bool = False
  ) -> "GraphFiles":
    """Adds side files from the graphs' folder or, with `or_above`, from its parent."""
    folder = self.graphs[0].parent
    places = [folder.parent, folder] if or_above else [folder]
    paths = (place / name for place in places for name in (*needed, *optional))
    beside = {path.name: path for path in paths if path.is_file()}
    if missing := [name for name in needed if name not in beside]:
      raise UserError(f"{places[0]} has {self.format} graphs but no {some(missing)}.")
    return dataclasses.replace(self, beside=self.beside | beside)


@dataclasses.dataclass
class GraphFormat(abc.ABC):
  """Finds and reads one format. Each subclass is listed in `graph_files.py`.

  Attributes:
    name: what messages and `GraphFiles.format` call the format.
    needed_files: the names of the side files that must lie beside the graphs.
    optional_files: the names of the side files that may lie there.
    attributes_file: the name of a side file that is read only for objects' attributes.
    has_boxes: False if the format has no boxes, so each object gets the whole image.
    files_for_parsers: the format's files, as a message lists them. It is None unless
      people drew the graphs and their boxes, so that a parser can learn from them.
    classes: the format's own list of object labels, if it has one. `images` sets it.
    predicates: the format's own list of predicates, which is set in the same way.
  """

  name: ClassVar[str]
  needed_files: ClassVar[Sequence[str]] = ()
  optional_files: ClassVar[Sequence[str]] = ()
  attributes_file: ClassVar[str | None] = None
  has_boxes: ClassVar[bool] = True
  files_for_parsers: ClassVar[str | None] = None

  files: GraphFiles
  issues: DataIssues
  size_of: SizeOf
  classes: list[str] = dataclasses.field(default_factory=list)
  predicates: list[str] = dataclasses.field(default_factory=list)

  @staticmethod
  @abc.abstractmethod
  def detect(place: Place) -> list[Path]:
    """Returns the files at `place` that hold graphs in this format."""

  @classmethod
  def with_side_files(cls, files: GraphFiles) -> GraphFiles:
    return files.with_beside(cls.needed_files, cls.optional_files)

  @abc.abstractmethod
  def images(self) -> Iterable[AnnotatedImage]:
    """Reads the graphs, lazily where the format allows."""
