"""The in-memory types for captioned images, scene graphs and examples."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from etils.epath import Path
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError, some
from sgcap_jax._text import notebooks
from sgcap_jax.data._io import arguments

SPLITS = ("train", "val", "test")
Record = dict[str, Any]  # one image's prepared data, by field name
Json = Any  # a value from a user's file, not yet checked
Fields = dict[str, Any]  # a struct's arguments; `Any` lets NumPy arrays pass as JAX's
Triple = tuple[str, ...]  # subject, predicate and object, or an object on its own


@dataclasses.dataclass
class CaptionedImage:
  """An image and its captions, as read from a caption file of any format."""

  image_id: str
  file_name: str
  captions: list[str]
  where: str  # the file and entry that it was read from, for error messages
  split: str | None = None
  file_split: str | None = None  # the split that its caption file's path suggests
  is_in_side_split: bool = False  # as `qual_test` is, which `test` goes before
  group: str | None = None  # Images with the same group always share a split.
  size: list[float] | None = None  # width and height
  coco_id: str | None = None
  imgid: str | None = None  # the number that Karpathy's Flickr files give the image
  has_own_id: bool = False  # Whether the file gave an id as well as a file name.
  triples: list[Triple] = dataclasses.field(default_factory=list)
  tokens: list[str] = dataclasses.field(default_factory=list)  # the captions, tokenised


@dataclasses.dataclass
class Graph:
  """An unpadded scene graph with text labels. Build one with `from_relations`.

  Attributes:
    labels: [N] the name of each object.
    boxes: [N, 4] (left, top, right, bottom) as fractions of the image.
    object_scores: [N] each object's confidence, which is 1 for human annotations.
    pairs: [E, 2] the indices of each relation's subject and object.
    predicates: [E] the name of each relation.
    relation_scores: [E] each relation's confidence.
    attributes: [N] each object's attributes, best first, such as ("red", "2"). By
      default there are none.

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
      relations: (subject, predicate, object), best first. Subject and object are each
        an index into `labels`, or a label that occurs there exactly once.
      boxes: [N, 4] fractions of the image. By default each is the whole image.
      attributes: each object's list of attributes, such as ["red"].
    """
    names = arguments.strings("labels", labels)
    fractions = arguments.fractions("boxes", boxes, len(names))
    checked = [_checked_relation(relation, names) for relation in relations]
    attributes = _checked_attributes("", attributes, len(names))
    return cls.certain(names, fractions, checked, attributes)

  @classmethod
  def certain(
    cls,
    labels: list[str],
    boxes: ArrayLike,
    relations: list[tuple[int, str, int]],
    attributes: Sequence[Sequence[str]] = (),
  ) -> "Graph":
    """Makes a graph whose scores are all 1, without validating the arguments."""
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
    """Makes a graph with no objects, for an image in which nothing was found."""
    return cls.certain([], [], [])

  def triples(self) -> list[tuple[str, str, str]]:
    """Lists each relation as the labels of its subject, predicate and object."""
    relations = zip(self.pairs, self.predicates, strict=True)
    return [(self.labels[s], name, self.labels[o]) for (s, o), name in relations]

  def _repr_html_(self) -> str:
    relations = zip(self.pairs.tolist(), self.predicates, strict=True)
    triples = [(s, name, o) for (s, o), name in relations]
    return notebooks.block(notebooks.graph_html(self.labels, self.attributes, triples))


def checked_graph(graph: Graph, whose: str) -> Graph:
  """Checks a user's graph, and returns a copy with arrays of the right types.

  `whose` is a prefix for error messages, such as "examples[3]: the graph's ".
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
    _checked_attributes(whose, graph.attributes, n),
  )


def graph_to_record(graph: Graph) -> Record:
  """Converts a graph to a dict for saving. Attributes are joined with newlines."""
  return vars(graph) | {"attributes": ["\n".join(x) for x in graph.attributes]}


def graph_from_record(record: Record) -> Graph:
  lists = [text.split("\n") if text else () for text in record.get("attributes", ())]
  fields: Record = record | {"attributes": lists}
  return Graph(**fields)


def _checked_attributes(
  whose: str, lists: Sequence[Sequence[str]], objects: int
) -> list[list[str]]:
  if len(lists) not in (0, objects):
    raise UserError(
      f"{whose}attributes should have a list for each of {objects} objects."
    )
  return [arguments.strings(f"{whose}attributes[{i}]", x) for i, x in enumerate(lists)]


def _checked_relation(relation: object, labels: list[str]) -> tuple[int, str, int]:
  def position(end: object) -> int:
    if isinstance(end, str) and labels.count(end) == 1:
      return labels.index(end)
    if arguments.is_integer(end) and end in range(len(labels)):
      return int(cast(int, end))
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
  """An image and its scene graph, as read from a graph file of any format.

  Attributes:
    stem: its photograph's file name, without folders and suffix.
    graph: the `Graph` as annotated, including duplicate relations and self-relations.
      It is None if the file's entry was invalid and was skipped.
    where: the file and entry that it was read from, for error messages.
    has_any_id: True if `image_id` may be any identifier: an id, COCO id or file name.
      Otherwise it is the id in the graphs' data set, such as Visual Genome.
    file_name: its photograph's whole name, if the format gives it.
    unstated_weight: the weight of object pairs with no relation in the loss of a
      scene-graph parser. 1 treats them as certain negatives. A pair with a relation is
      weighted by that relation's score.
  """

  image_id: str
  stem: str
  graph: Any
  coco_id: str | None = None
  split: str | None = None
  where: str = ""
  has_any_id: bool = False
  file_name: str | None = None
  unstated_weight: float = 1.0
  # The next three fields are set only if the graph file gives the photograph's path.
  folders: Sequence[Path] = ()  # The photograph is in the first of these that has it.
  photo: str = ""  # the photograph's path within that folder
  size: Sequence[float] = ()  # the width and height at which the boxes were drawn

  @classmethod
  def with_any_id(
    cls, image_id: str, stem: str, graph: Graph | None, where: str
  ) -> "AnnotatedImage":
    return cls(image_id, stem, graph, where=where, has_any_id=True)


@dataclasses.dataclass
class Annotations:
  """A scene-graph data set, with its object and predicate lists if it defines any."""

  images: Iterable[AnnotatedImage]
  classes: list[str] | None = None
  predicates: list[str] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
  """One image with its captions, region features and scene graph, each optional.

  The fields are validated on construction. Use `dataclasses.replace` to change them.

  Attributes:
    captions: the raw texts. A single string is one caption. Inference needs none.
    features: [R, D] region features. float16 is kept, and other dtypes become float32.
      R may differ between images.
    boxes: [R, 4] (left, top, right, bottom) of the regions, as fractions of the image.
      By default each is the whole image.
    whole: [D] the feature of the whole image. By default the mean of `features`.
    graph: its scene graph.
    image_id: its id in results files. This field and those below are not batched.
    file_name: its photograph's name, as the file of captions gives it.
    path: where its photograph is, if that was found.
    split: "train", "val" or "test".
    size: its width and height in pixels, if the file of captions gives them.

  Example:
    example = data.Example(
      captions=["A dog on a sofa.", "A dog rests."],
      features=np.ones((2, 16)),
      boxes=[[0.2, 0.1, 0.6, 0.7], [0.0, 0.4, 1.0, 1.0]],
      graph=data.Graph.from_relations(["dog", "sofa"], [(0, "on", 1)]),
    )
  """

  captions: Sequence[str] = ()
  features: ArrayLike | None = dataclasses.field(default=None, repr=False)
  boxes: ArrayLike | None = dataclasses.field(default=None, repr=False)
  whole: ArrayLike | None = dataclasses.field(default=None, repr=False)
  graph: Graph | None = dataclasses.field(default=None, repr=False)
  _: dataclasses.KW_ONLY
  image_id: str | None = None
  file_name: str | None = None
  path: os.PathLike[str] | None = None
  split: str | None = None
  size: Sequence[float] | None = None

  def __post_init__(self) -> None:
    texts = [self.captions] if isinstance(self.captions, str) else self.captions
    checked: Record = {"captions": arguments.strings("captions", texts)}
    if self.features is not None:
      features = checked["features"] = arguments.floats(
        "features", self.features, "regions", "width"
      )
      if not features.size:
        raise UserError(f"features has the shape {list(features.shape)}: it is empty.")
      if self.boxes is not None:
        checked["boxes"] = arguments.fractions("boxes", self.boxes, len(features))
      if self.whole is not None:
        checked["whole"] = arguments.floats("whole", self.whole, features.shape[1])
    elif self.boxes is not None or self.whole is not None:
      raise UserError(
        "boxes and whole go with features. For one feature of the whole image, pass "
        "features=whole[None]. A graph holds its own boxes."
      )
    if not isinstance(self.graph, Graph | None):
      raise UserError(
        f"graph is a {type(self.graph).__name__}. Make it with "
        "data.Graph.from_relations(labels, relations)."
      )
    for name, value in checked.items():
      object.__setattr__(self, name, value)
