"""What every reader produces, whatever the format that it reads."""

import dataclasses

import numpy as np

SPLITS = ("train", "val", "test")


@dataclasses.dataclass
class CaptionedImage:
  image_id: str
  file_name: str
  captions: list[str]
  split: str | None = None


@dataclasses.dataclass
class Graph:
  """A scene graph of any size, with its labels as text."""

  labels: list[str]  # [N]
  boxes: np.ndarray  # [N, 4] (left, top, right, bottom) as fractions of the image
  object_scores: np.ndarray  # [N] confidence; 1 where a person drew it
  pairs: np.ndarray  # [E, 2] positions of subject and object
  predicates: list[str]  # [E]
  relation_scores: np.ndarray  # [E]

  @classmethod
  def certain(
    cls, labels: list[str], boxes: object, relations: list[tuple[int, str, int]]
  ) -> "Graph":
    """An annotated graph, from its (subject, predicate, object) relations."""
    return cls(
      labels=labels,
      boxes=np.asarray(boxes, np.float32).reshape(-1, 4),
      object_scores=np.ones(len(labels), np.float32),
      pairs=np.array([(s, o) for s, _, o in relations], np.int32).reshape(-1, 2),
      predicates=[predicate for _, predicate, _ in relations],
      relation_scores=np.ones(len(relations), np.float32),
    )


@dataclasses.dataclass
class AnnotatedImage:
  image_id: str
  stem: str  # of its photograph's file name
  graph: Graph  # as annotated, with any repeats and relations of an object to itself
  coco_id: str | None = None
  split: str | None = None


@dataclasses.dataclass
class Annotations:
  """A data set of graphs. Where its labels are free text, it has no lists of them."""

  images: list[AnnotatedImage]
  classes: list[str] | None
  predicates: list[str] | None
