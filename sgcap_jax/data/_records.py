"""What every reader produces, whatever the format that it reads."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._io import arguments

SPLITS = ("train", "val", "test")
Record = dict[str, Any]  # one image's fields in a store, by name
Json = Any  # a value from a user's file, not yet checked
Fields = dict[str, Any]  # NumPy arrays for a struct, whose fields are typed as JAX's
Triple = tuple[str, ...]  # subject, predicate and object, or an object on its own


@dataclasses.dataclass
class CaptionedImage:
  """An image with its captions, as a reader of captions gives it."""

  image_id: str
  file_name: str
  captions: list[str]
  where: str  # its file and record, for messages
  split: str | None = None
  file_split: str | None = None  # the one that its caption file's name or folder gives
  group: str | None = None  # Images of one group are in one split.
  size: list[float] | None = None  # width and height
  coco_id: str | None = None
  imgid: str | None = None  # Karpathy's number for one of Flickr's images
  has_own_id: bool = False  # Its file gave it one beside its file name.
  triples: list[Triple] = dataclasses.field(default_factory=list)
  tokens: list[str] = dataclasses.field(default_factory=list)  # of each caption


@dataclasses.dataclass
class Graph:
  """A scene graph of any size, with its labels as text. `from_relations` makes one.

  Attributes:
    labels: [N] the name of each object.
    boxes: [N, 4] (left, top, right, bottom) as fractions of the image.
    object_scores: [N] confidence; 1 where a person drew it.
    pairs: [E, 2] the positions of each relation's subject and object.
    predicates: [E] the name of each relation.
    relation_scores: [E] confidence.
    attributes: [N] each object's, best first, such as ("red", "2"). By default none.

  Example:
    graph = data.Graph.from_relations(
      ["dog", "sofa", "lamp"], [("dog", "on", "sofa"), (2, "next to", 1)]
    )
    assert graph.triples() == [("dog", "on", "sofa"), ("lamp", "next to", "sofa")]
  """

  labels: list[str]
  boxes: np.ndarray
  object_scores: np.ndarray
  pairs: np.ndarray
  predicates: list[str]
  relation_scores: np.ndarray
  attributes: Sequence[Sequence[str]] = ()

  def __post_init__(self) -> None:
    self.attributes = self.attributes or [()] * len(self.labels)

  @classmethod
  def from_relations(
    cls,
    labels: Sequence[str],
    relations: Iterable[tuple[int | str, str, int | str]] = (),
    boxes: ArrayLike | None = None,
    attributes: Sequence[Sequence[str]] = (),
  ) -> "Graph":
    """Makes a graph whose scores are all 1, and checks it.

    Args:
      labels: the name of each object.
      relations: (subject, predicate, object), best first. An object is given by its
        position in `labels`, or by its label if no other has that.
      boxes: [N, 4] fractions of the image. By default each is the whole image.
      attributes: a list for each object.
    """
    names = arguments.strings("labels", labels)
    fractions = arguments.fractions("boxes", boxes, len(names))
    found = [_relation(x, names) for x in relations]
    return cls.certain(names, fractions, found, _attributes("", attributes, len(names)))

  @classmethod
  def certain(
    cls,
    labels: list[str],
    boxes: object,
    relations: list[tuple[int, str, int]],
    attributes: Sequence[Sequence[str]] = (),
  ) -> "Graph":
    """Makes a graph whose scores are all 1, from parts that are already checked."""
    return cls(
      labels=labels,
      boxes=np.asarray(boxes, np.float32).reshape(-1, 4),
      object_scores=np.ones(len(labels), np.float32),
      pairs=np.array([(s, o) for s, _, o in relations], np.int32).reshape(-1, 2),
      predicates=[predicate for _, predicate, _ in relations],
      relation_scores=np.ones(len(relations), np.float32),
      attributes=attributes,
    )

  @classmethod
  def empty(cls) -> "Graph":
    """The graph of an image in which nothing was found."""
    return cls.certain([], [], [])

  def triples(self) -> list[tuple[str, str, str]]:
    """Each relation as the labels of its subject, predicate and object."""
    relations = zip(self.pairs, self.predicates, strict=True)
    return [(self.labels[s], name, self.labels[o]) for (s, o), name in relations]


def checked_graph(graph: Graph, whose: str) -> Graph:
  """Returns a copy of a user's graph with arrays of the right types.

  Fields that do not agree are refused, in a message that starts with `whose`.
  """
  labels = arguments.strings(f"{whose}labels", graph.labels)
  predicates = arguments.strings(f"{whose}predicates", graph.predicates)
  n, e = len(labels), len(predicates)
  pairs = graph.pairs if np.size(graph.pairs) else np.zeros((0, 2))
  pairs = arguments.floats(f"{whose}pairs", pairs, e, 2)
  if ((pairs < 0) | (pairs >= n) | (pairs % 1 != 0)).any():
    raise UserError(f"{whose}pairs should be positions among its {n} objects.")
  return Graph(
    labels,
    arguments.fractions(f"{whose}boxes", graph.boxes, n),
    arguments.floats(f"{whose}object_scores", graph.object_scores, n),
    pairs.astype(np.int32),
    predicates,
    arguments.floats(f"{whose}relation_scores", graph.relation_scores, e),
    _attributes(whose, graph.attributes, n),
  )


def graph_to_record(graph: Graph) -> Record:
  """Returns a graph's fields for a store. An object's attributes become one text."""
  return vars(graph) | {"attributes": ["\n".join(x) for x in graph.attributes]}


def graph_from_record(record: Record) -> Graph:
  """Undoes `graph_to_record`."""
  lists = [text.split("\n") if text else () for text in record.get("attributes", ())]
  fields: Record = record | {"attributes": lists}
  return Graph(**fields)


def _attributes(
  whose: str, given: Sequence[Sequence[str]], objects: int
) -> list[list[str]]:
  if len(given) not in (0, objects):
    raise UserError(
      f"{whose}attributes should have a list for each of {objects} objects."
    )
  return [arguments.strings(f"{whose}attributes[{i}]", x) for i, x in enumerate(given)]


def _relation(relation: object, labels: list[str]) -> tuple[int, str, int]:
  def position(end: object) -> int:
    if isinstance(end, str) and labels.count(end) == 1:
      return labels.index(end)
    if arguments.is_integer(end) and end in range(len(labels)):
      return int(end)  # type: ignore[call-overload]
    raise UserError(
      f"The relation {relation!r:.80} names {end!r:.40}, which is neither a position "
      f"among the labels nor the label of exactly one object: {some(labels, 20)}."
    )

  match relation:
    case (subject, str(predicate), target):
      return position(subject), predicate, position(target)
  raise UserError(
    f"{relation!r:.80} is no relation. Give a list of (subject, predicate, object), "
    "such as [(0, 'on', 1)]."
  )


@dataclasses.dataclass
class AnnotatedImage:
  """An image with its scene graph, as a reader of graphs gives it."""

  image_id: str
  stem: str  # of its photograph's file name
  # As annotated, with any repeats and relations of an object to itself. A reader
  # gives None for a bad record that was skipped.
  graph: Any
  coco_id: str | None = None
  split: str | None = None
  where: str = ""  # its file and record, for messages
  has_any_id: bool = False  # Its id is not its data set's own, but the captions'.
  file_name: str | None = None  # where the format gives a whole one
  # The weight, in a parser's loss, of a pair of objects that the graph does not relate.
  # 1 says that such a pair is known to be unrelated. A relation weighs its score.
  unstated_weight: float = 1.0

  @classmethod
  def of_any_id(
    cls, image_id: str, stem: str, graph: Graph | None, where: str
  ) -> "AnnotatedImage":
    return cls(image_id, stem, graph, where=where, has_any_id=True)


@dataclasses.dataclass
class Annotations:
  """A data set of graphs. Where its labels are free text, it has no lists of them."""

  images: Iterable[AnnotatedImage]
  classes: list[str] | None = None
  predicates: list[str] | None = None
