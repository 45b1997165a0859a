"""Draws line charts as SVG, with Matplotlib."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from sgcap_jax._pipeline.captioning import drawing
from sgcap_jax._text.escaping import escaped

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
  from matplotlib import figure, style  # Importing it slows every command's start.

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
