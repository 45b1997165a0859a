"""Writes the report as one HTML file, and draws its line charts with Matplotlib."""

import base64
import hashlib
import importlib.resources
import io
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from sgcap_jax._pipeline.photos import drawing
from sgcap_jax._text.escaping import escaped
from sgcap_jax.data._records import Record

# The security policy lets the page fetch nothing, and run no script but its own.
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


def render(content: Record) -> str:
  """Returns the page's HTML."""
  files = importlib.resources.files(__package__)
  script = (files / "page.js").read_text("utf-8")
  shown = {key: value for key, value in content.items() if key != "log"}
  return _PAGE.format(
    digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    style=(files / "page.css").read_text("utf-8"),
    curves="".join(_curves(content)),
    content=json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c"),
    script=script,
  )


def _curves(content: Record) -> Iterator[str]:
  """Yields the training curves as images, since inline SVGs would share their ids.

  The second stage's steps are counted on from the checkpoint that it began with.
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
  """Draws what `plot` does, with a dashed vertical line at each x in `marks`.

  A line without points still uses up a colour, so that related charts match.
  """
  from matplotlib import figure, style  # Only a chart waits for this import.

  with drawing.writing_svg(), style.context(["default", _STYLE]):
    chart = figure.Figure((6, 3.7), layout="constrained")
    axes = chart.add_subplot(xlabel=escaped(x_title))
    axes.set_title(escaped(title), loc="left", weight="bold")
    axes.grid(axis="y", color="#e2e8f0")
    axes.locator_params(nbins=6, steps=(1, 2, 5, 10))
    names = {}
    for number, (name, points) in enumerate(lines.items()):
      if len(points):
        # A long line joins the means of runs of its points.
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
