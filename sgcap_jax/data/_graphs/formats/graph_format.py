"""The base class of scene-graph readers, and the set of files that a reader takes."""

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

# A function of (photograph's name, location for error messages). It returns the
# photograph's (width, height), or None if that image is not needed.
SizeOf = Callable[[str, str], Sequence[float] | None]


@dataclasses.dataclass(frozen=True)
class GraphFiles:
  """A data set's graph files, and auxiliary files such as label lists (`beside`)."""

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
    """Maps each graph file to the split that its folder or file name indicates.

    If all the files indicate the same split, each is mapped to None.
    """
    by_folder = {x: split_of_word(x.parent.name) for x in self.graphs}
    by_name = {x: parse_split_name(x.stem).split for x in self.graphs}
    several = (x for x in (by_folder, by_name) if len(set(x.values())) > 1)
    return next(several, dict.fromkeys(self.graphs))

  def with_beside(
    self, needed: Collection[str], optional: Collection[str], or_above: bool = False
  ) -> "GraphFiles":
    """Returns a copy with the named auxiliary files, such as label lists, added.

    They are looked for in the graphs' folder and, if `or_above`, in its parent.
    """
    folder = self.graphs[0].parent
    places = [folder.parent, folder] if or_above else [folder]
    paths = (place / name for place in places for name in (*needed, *optional))
    beside = {path.name: path for path in paths if path.is_file()}
    if missing := [name for name in needed if name not in beside]:
      raise UserError(f"{places[0]} has {self.format} graphs but no {some(missing)}.")
    return dataclasses.replace(self, beside=self.beside | beside)


@dataclasses.dataclass
class GraphFormat(abc.ABC):
  """The base class of scene-graph readers. `graph_files.py` lists the subclasses.

  Attributes:
    name: the format's name in messages and in `GraphFiles.format`.
    needed_files: the names of required auxiliary files, such as label lists.
    optional_files: the names of optional auxiliary files.
    attributes_file: an auxiliary file that is read only if attributes are wanted.
    has_boxes: False if the format has no boxes, so each object gets the whole image.
    files_for_parsers: the format's file names, for error messages. It is set only for
      formats with human-annotated graphs and boxes, which can train a parser.
    classes: the data set's list of object labels, if any. `images()` fills it in.
    predicates: the data set's list of predicates, if any. `images()` fills it in.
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
