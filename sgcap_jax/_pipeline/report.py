"""Writes an HTML report of a run's captions, attention and training curves."""

import base64
import hashlib
import importlib.resources
import io
import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from etils.epath import Path

from sgcap_jax import _boxes, decoding, metrics
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.captioning.evaluate import Evaluation, Results
from sgcap_jax._pipeline.photos import drawing
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.runs.workdir import STAGES
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import history
from sgcap_jax._runtime.terminal import escaped
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._records import Record
from sgcap_jax.structs import Batch

# The page's Content-Security-Policy blocks all network requests and any other script.
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; \
img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>Captions</title>
<style>{style}</style>
<header></header>
<section id="curves">{curves}</section>
<nav></nav>
<main><noscript>This page needs JavaScript.</noscript></main>
<script type="application/json" id="content">{content}</script>
<script>{script}</script>
</html>
"""
# Each chart has a title, the key of the logged value, and the stages that it shows.
_CURVES = (
  ("Cross-entropy loss", "loss", ("cross_entropy",)),
  ("Reward of the samples", "reward", ("self_critical",)),
  ("Validation score", "validation_score", ("cross_entropy", "self_critical")),
)
Lines = Mapping[str, Sequence[tuple[float, float]]]
_MOST_POINTS, _MOST_DOTS = 300, 30
_STYLE = {
  "svg.fonttype": "none",  # Text is written as text, and not as outlines.
  "svg.hashsalt": "sgcap",  # Without a salt, the ids in the file are random.
  "text.parse_math": False,
  "font.size": 11,
  "axes.prop_cycle": "cycler(color=['2563eb', 'ea580c', '0d9488', '9333ea', '475569'])",
  "axes.formatter.useoffset": False,
  "axes.formatter.limits": (-5, 9),
  "axes.spines.top": False,
  "axes.spines.right": False,
}
_log = logging.getLogger(__name__)
_BATCH, _SIDE = 8, 640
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


def _attention(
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


def gather(evaluation: Evaluation, results: Results, count: int) -> Record:
  """Collects the report's data for `count` images, spread from best to worst score."""
  assembly, workdir = evaluation.assembly, evaluation.model.folder
  split, sources = results.scores["split"], assembly.settings.sources
  if not results.captions:
    raise UserError(f"The weights have been trained on every {split} image.")
  if not (names := [name for name in metrics.SCORES if name in results.scores]):
    raise UserError("None of evaluate.metrics could run, so images cannot be ranked.")
  examples = assembly.prepared.splits[split]
  scores = results.per_image
  ranked_by = "CIDEr" if "CIDEr" in names else names[-1]
  order = np.argsort([-row[ranked_by] for row in scores], kind="stable")
  ranks = np.unique(np.linspace(0, len(order) - 1, count).round().astype(int))
  chosen = [examples[row] for row in order[ranks]]
  split_caption = assembly.tokens.tokenizer.split
  captions = [split_caption(results.captions[x.image_id]) for x in chosen]
  captions = [words[: assembly.settings.decode.max_length] for words in captions]
  seen = _attention(evaluation, split, order[ranks], captions)
  paths = _photo_paths(assembly, chosen)
  # Apply a photograph's EXIF rotation only if the run computed the boxes itself. Boxes
  # imported from files refer to the unrotated pixels.
  turn = sources.reads_photos
  decoding = photos.Decoding(_SIDE, sources.data.pixel_rules, turn)
  images = [
    {
      "id": example.image_id,
      "file": example.file_name,
      "rank": int(rank) + 1,
      "scores": {name: scores[order[rank]][name] for name in names},
      "words": words,
      "references": example.captions,
      "photo": _embedded(paths.get(example.image_id), decoding),
      **look,
    }
    for rank, example, words, look in zip(ranks, chosen, captions, seen, strict=True)
  ]
  first_stage = workdir.saved(STAGES[0]).best()  # where the second stage started
  return {
    "title": workdir.path.name,
    "model": assembly.settings.model["target"].rpartition(":")[2],
    "scores": results.scores,
    "metrics": names,
    "rankedBy": ranked_by,
    "log": history.read(workdir.path),
    "firstStageStep": first_stage[1] if first_stage else 0,
    "images": images,
  }


def _photo_paths(
  assembly: Assembly, examples: Sequence[StoredExample]
) -> dict[str, Path]:
  """Finds the images' photographs, even if the run itself read none."""
  if assembly.prepared.photos or not (root := Importer(assembly.settings.sources).root):
    return assembly.prepared.photos
  images = {x.image_id: {"file_name": x.file_name, "split": ""} for x in examples}
  return photo_files.search(root, images)[0]


def _embedded(path: Path | None, decoding: photos.Decoding) -> Record | None:
  if path is None:
    return None
  try:
    image = decoding.load(path).image
  except UserError as error:
    _log.warning("%s", error)
    return None
  image.thumbnail((_SIDE, _SIDE))
  image.save(file := io.BytesIO(), "JPEG", quality=88)
  url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
  return {"url": url, "aspect": image.width / image.height}


def render(content: Record) -> str:
  """Returns the page's HTML."""
  files = importlib.resources.files(__package__)
  script = (files / "report.js").read_text("utf-8")
  shown = {key: value for key, value in content.items() if key != "log"}
  return _PAGE.format(
    digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    style=(files / "report.css").read_text("utf-8"),
    curves="".join(_curves(content)),
    content=json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c"),
    script=script,
  )


def _curves(content: Record) -> Iterator[str]:
  """Yields the training curves as images, since inline SVGs would share their ids.

  Self-critical steps continue the numbering of the checkpoint that they started from.
  """
  checkpoint = content["scores"]["checkpoint"]
  starts = {"cross_entropy": 0, "self_critical": content["firstStageStep"]}
  step = starts[checkpoint["stage"]] + checkpoint["step"]
  for title, key, stages in _CURVES:
    lines = {
      stage.replace("_", "-"): [
        (start + row["step"], row[key])
        for row in content["log"]
        if row["stage"] == stage and stage in stages and key in row
      ]
      for stage, start in starts.items()
    }
    if any(lines.values()):
      marks = {"this checkpoint": step} if checkpoint["stage"] in stages else {}
      svg = base64.b64encode(line_chart(lines, "Step", title, marks).encode())
      yield f'<img alt="{title}" src="data:image/svg+xml;base64,{svg.decode()}">'


def plot(lines: Lines, x_title: str = "", title: str = "") -> str:
  """Draws named lines of (x, y) points as an SVG chart.

  Example:
    rows = experiment.open("run").history()
    svg = experiment.plot({"loss": list(enumerate(x["loss"] for x in rows))}, "Step")
  """
  return line_chart(lines, x_title, title, {})


def line_chart(
  lines: Lines, x_title: str, title: str, marks: Mapping[str, float]
) -> str:
  """Draws an SVG line chart, with a dashed vertical line at each x in `marks`.

  An empty line still uses up a colour, so each line keeps its colour across charts.
  """
  from matplotlib import figure, style  # Imported here because it is slow.

  with drawing.writing_svg(), style.context(["default", _STYLE]):
    chart = figure.Figure((6, 3.7), layout="constrained")
    axes = chart.add_subplot(xlabel=escaped(x_title))
    axes.set_title(escaped(title), loc="left", weight="bold")
    axes.grid(axis="y", color="#e2e8f0")
    axes.locator_params(nbins=6, steps=(1, 2, 5, 10))
    names = {}
    for number, (name, points) in enumerate(lines.items()):
      if len(points):
        # Downsample a long line by averaging consecutive points.
        runs = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
        x, y = np.transpose([run.mean(axis=0) for run in runs])
        shape = "o-" if len(points) <= _MOST_DOTS else "-"
        (line,) = axes.plot(x, y, shape, c=f"C{number}", ms=4, gid=f"line-{number}")
        names[line] = escaped(name)
    for name, place in marks.items():
      names[axes.axvline(place, c="#0f172a", ls="--", lw=1, gid="mark")] = name
    chart.legend(
      names, names.values(), loc="outside lower center", ncols=3, frameon=False
    )
    metadata = {"Title": escaped(title), "Creator": None, "Date": None}
    chart.savefig(file := io.StringIO(), format="svg", metadata=metadata)
  # Without the XML declaration, the chart can be pasted into HTML too.
  return "<svg" + file.getvalue().partition("<svg")[2]
