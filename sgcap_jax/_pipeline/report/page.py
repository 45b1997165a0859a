"""Writes the report as one HTML file, with its content, charts, style and script."""

import base64
import hashlib
import importlib.resources
import json
from collections.abc import Iterator, Mapping
from typing import Any

from sgcap_jax._pipeline.report import charts

# The security policy lets the page fetch nothing, and run no script but its own.
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
{generator}\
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


def render(content: Mapping[str, Any], mark: str | None = None) -> str:
  """Returns the page. A `mark` is kept in it to tell a later command its source."""
  files = importlib.resources.files(__package__)
  script = (files / "page.js").read_text("utf-8")
  shown = {key: value for key, value in content.items() if key != "log"}
  return _PAGE.format(
    digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    generator=f'<meta name="generator" content="{mark}">\n' if mark else "",
    style=(files / "page.css").read_text("utf-8"),
    curves="".join(_curves(content)),
    content=json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c"),
    script=script,
  )


def _curves(content: Mapping[str, Any]) -> Iterator[str]:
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
      svg = base64.b64encode(charts.line_chart(lines, "Step", title, marks).encode())
      yield f'<img alt="{title}" src="data:image/svg+xml;base64,{svg.decode()}">'
