"""Collects what a report or a figure shows: photographs, and each word's attention."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax import _boxes, decoding
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.captioning.evaluate import Evaluation
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._records import Record
from sgcap_jax.structs import Batch

_log = logging.getLogger(__name__)
_BATCH = 8
_SAME_BOX = 0.7  # A region and a graph object are shown as one above this IoU.
# These two tables map the name of an attention module to what it attends over.
_ITEMS = {
  "attend_regions": "regions",
  "attend_objects": "regions",
  "attend_nodes": "nodes",
  "attend_triples": "triples",
}
_CHOICES = {
  "attend_modalities": ["regions", "triples"],
  "attend_views": ["nodes", "triples"],
}


def by_word(
  evaluation: Evaluation,
  split: str,
  rows: np.ndarray,
  captions: Sequence[Sequence[str]],
) -> list[Record]:
  """Returns each image's regions and graph, with each word's attention over them."""
  assembly, model = evaluation.assembly, evaluation.model
  captioning, params = model.captioning(), model.params()
  data, images = assembly.batches(split), []
  tokens = np.zeros((len(rows), assembly.settings.decode.max_length), np.int32)
  starts = []  # A word of several tokens is shown with the attention of its first.
  for row, words in zip(tokens, captions, strict=True):
    ids = [model.vocabulary.encode([word]) for word in words]
    firsts = np.cumsum([0, *map(len, ids)])[:-1]
    starts.append(np.minimum(firsts, len(row) - 1))
    joined = [*itertools.chain.from_iterable(ids)][: len(row)]
    row[: len(joined)] = joined

  @jax.jit
  def attend(
    params: Params, constants: PyTree, batch: Batch, tokens: jax.Array
  ) -> PyTree:
    bound = captioning.with_constants(constants)
    return decoding.attention_weights(
      bound.decoder(params), *bound.inputs(batch), tokens
    )

  for start in range(0, len(rows), _BATCH):
    part = np.arange(start, min(start + _BATCH, len(rows)))
    batch = data.load(rows[filled := np.resize(part, _BATCH)])
    weights = attend(params, captioning.constants, batch, tokens[filled])
    for place, position in enumerate(part.tolist()):
      image, on = jax.tree.map(lambda x, i=place: np.asarray(x[i]), (batch, weights))
      example = data.examples[rows[position]]
      seen = _image_attention(example, image, on, starts[position])
      images.append(seen)
      if seen["regions"]:  # DETR's regions have labels too.
        record = assembly.prepared.stores["regions"][example.regions_row or 0]
        for region, label in zip(
          seen["regions"], record.get("labels", ()), strict=False
        ):
          region["label"] = label
  return images


def _image_attention(
  example: StoredExample,
  batch: PyTree,
  weights: Mapping[str, np.ndarray],
  words: np.ndarray,
) -> Record:
  """Describes an image, and its attention at the times of these `words`."""
  seen: Record = dict(regions=[], objects=[], relations=[], choice=None)
  over = {_ITEMS[name]: x[words] for name, x in weights.items() if name in _ITEMS}
  attention, graph = {}, example.graph
  if graph:
    has_boxes = (graph.boxes != (0, 0, 1, 1)).any()
    parts = zip(graph.labels, graph.attributes, _rounded(graph.boxes), strict=True)
    seen["objects"] = [
      {
        "label": label,
        "attributes": list(attributes),
        "box": box if has_boxes else None,
      }
      for label, attributes, box in parts
    ]
    seen["relations"] = [
      [s, predicate, o]
      for (s, o), predicate in zip(graph.pairs.tolist(), graph.predicates, strict=True)
    ]
    mask = np.concatenate([batch.graph.object_mask, batch.graph.relation_mask])
    if "nodes" in over and over["nodes"].shape[1] == len(mask):
      attention["nodes"] = over["nodes"][:, mask]
    if "triples" in over and "triple_relations" in weights:
      by_relation = np.zeros((len(words), len(batch.graph.relation_mask)))
      by_relation[:, weights["triple_relations"]] = over["triples"]
      attention["triples"] = by_relation[:, batch.graph.relation_mask]
  regions = batch.regions
  if regions and "regions" in over and over["regions"].shape[1] == len(regions.mask):
    attention["regions"] = over["regions"][:, regions.mask]
    boxes = regions.boxes[regions.mask]
    # Match each region to the graph object whose box it overlaps, if any.
    same: list[int | None] = [None] * len(boxes)
    if graph and has_boxes:
      overlaps = np.asarray(_boxes.iou(boxes[:, None], graph.boxes))
      same = [int(x.argmax()) if x.max() > _SAME_BOX else None for x in overlaps]
    seen["regions"] = [
      {"box": box, "object": i} for box, i in zip(_rounded(boxes), same, strict=True)
    ]
  for name in _CHOICES.keys() & weights.keys():
    seen["choice"], attention["choice"] = _CHOICES[name], weights[name][words]
  return seen | {"attention": {name: _rounded(x) for name, x in attention.items()}}


def _rounded(array: np.ndarray) -> list[list[float]]:
  return array.astype(float).round(4).tolist()


def photographs(
  assembly: Assembly, examples: Sequence[StoredExample], side: int
) -> Iterator[Image.Image | None]:
  """Yields each image's photograph, at most `side` pixels long, or else None."""
  sources, paths = assembly.settings.sources, _photo_paths(assembly, examples)
  # Apply a photograph's EXIF rotation only if the run computed the boxes itself. Boxes
  # imported from files refer to the unrotated pixels.
  decoding = photos.Decoding(side, sources.data.pixel_rules, sources.reads_photos)
  for path in (paths.get(example.image_id) for example in examples):
    image = None
    try:
      if path:
        image = decoding.load(path).image
        image.thumbnail((side, side))
    except UserError as error:
      _log.warning("%s", error)
    yield image


def _photo_paths(
  assembly: Assembly, examples: Sequence[StoredExample]
) -> dict[str, Path]:
  """Finds the images' photographs, even if the run itself read none."""
  if assembly.prepared.photos or not (root := Importer(assembly.settings.sources).root):
    return assembly.prepared.photos
  images = {x.image_id: {"file_name": x.file_name, "split": ""} for x in examples}
  return photo_files.search(root, images)[0]
