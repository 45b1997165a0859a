"""Scores of what a run finds in its images: its graphs' tuples, and CHAIR."""

import collections
import json
import logging
from collections.abc import Mapping, Sequence

from etils.epath import Path

from sgcap_jax import metrics
from sgcap_jax._runtime import storage
from sgcap_jax._text.tuples import Tuple
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.data._io import names
from sgcap_jax.data._records import Graph, Json
from sgcap_jax.metrics import _chair

_log = logging.getLogger(__name__)
_KINDS = {"objects": 1, "attributes": 2, "triples": 3}  # with their tuples' lengths
_KEPT = {
  *("images", "annotations", "categories"),
  *("id", "image_id", "category_id", "name", "file_name"),
}


def scores(
  examples: Sequence[StoredExample], captions: Mapping[str, str], root: str | None
) -> dict[str, Json]:
  """Those that these data allow. Both need English references."""
  if not retrieval.is_english_enough([example.captions for example in examples]):
    return {}
  found: dict[str, Json] = {}
  if examples[0].graph is not None:
    found["graph_tuples"] = _of_graphs(examples)
  if root and (objects := _annotated(examples, Path(root))):
    found |= metrics.chair(
      captions, {x.image_id: x.captions for x in examples}, objects
    )
  return found


def _of_graphs(examples: Sequence[StoredExample]) -> dict[str, dict[str, float]]:
  """By kind, over all images, the precision and recall of the references' tuples."""
  both, held, stated = (collections.Counter[int]() for _ in range(3))
  for example in examples:
    ours = _tuples(example.graph or Graph.empty())
    theirs = retrieval.stated(example.captions).keys()
    for counter, tuples in ((both, ours & theirs), (held, ours), (stated, theirs)):
      counter.update(map(len, tuples))
  return {
    kind: {"precision": both[n] / held[n], "recall": both[n] / max(1, stated[n])}
    for kind, n in _KINDS.items()
    if held[n]
  }


def _tuples(graph: Graph) -> set[Tuple]:
  described = zip(graph.labels, graph.attributes, strict=True)
  found: list[Tuple] = [(label, x) for label, own in described for x in own]
  found += [(s, retrieval.in_base_form(p), o) for s, p, o in graph.triples()]
  return {*map(retrieval.in_singular, [*found, *zip(graph.labels)])}


def _annotated(
  examples: Sequence[StoredExample], root: Path
) -> dict[str, set[str]] | None:
  """Each image's classes, if COCO's instance files under the root list them all."""
  photos = {x.image_id: names.stem(x.file_name) for x in examples}
  wanted, classes = set(photos.values()), dict[str, set[str]]()
  # Those of validation come first. They are the smaller, and have Karpathy's images.
  for file in sorted(storage.children(root / "annotations"), reverse=True):
    if file.match("instances_*.json") and wanted - classes.keys():
      try:
        classes |= _read_instances(file)
      except (ValueError, LookupError, TypeError, OSError) as error:
        _log.warning("%s cannot be read for CHAIR: %r.", file, error)
  return None if wanted - classes.keys() else {i: classes[photos[i]] for i in photos}


def _read_instances(file: Path) -> dict[str, set[str]]:
  """The classes in each photograph, by its stem; none unless they are COCO's 80."""

  def without_outlines(entry: dict[str, Json]) -> dict[str, Json]:
    return {key: entry[key] for key in _KEPT.intersection(entry)}

  content = json.loads(file.read_bytes(), object_hook=without_outlines)
  labels = {x["id"]: x["name"] for x in content["categories"]}
  if set(labels.values()) != _chair.CLASSES:
    return {}
  found = collections.defaultdict(set)
  for x in content["annotations"]:
    found[x["image_id"]].add(labels[x["category_id"]])
  return {names.stem(x["file_name"]): found[x["id"]] for x in content["images"]}
