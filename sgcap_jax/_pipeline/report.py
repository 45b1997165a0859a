"""Writes an HTML report of a run's captions, attention and training curves."""

import base64
import hashlib
import importlib.resources
import io
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from sgcap_jax import metrics
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning import attention
from sgcap_jax._pipeline.captioning.evaluate import Evaluation, Results
from sgcap_jax._pipeline.photos import drawing
from sgcap_jax._pipeline.runs.workdir import STAGES
from sgcap_jax._runtime import history
from sgcap_jax._runtime.terminal import escaped
from sgcap_jax.data._records import Record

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
_SIDE = 640


def gather(evaluation: Evaluation, results: Results, count: int) -> Record:
  """Collects the report's data for `count` images, spread from best to worst score."""
  assembly, workdir = evaluation.assembly, evaluation.model.folder
  split = results.scores["split"]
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
  seen = attention.by_word(evaluation, split, order[ranks], captions)
  photos = attention.photographs(assembly, chosen, _SIDE)
  images = [
    {
      "id": example.image_id,
      "file": example.file_name,
      "rank": int(rank) + 1,
      "scores": {name: scores[order[rank]][name] for name in names},
      "words": words,
      "references": example.captions,
      "photo": _embedded(next(photos)),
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


def _embedded(image: Image.Image | None) -> Record | None:
  if image is None:
    return None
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

  with drawing.locked(), style.context(["default", _STYLE]):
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
