"""Writes the commands' results: JSON for a pipe, and tables for a terminal."""

import itertools
import json
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from etils.epath import Path

from sgcap_jax._runtime import hosts
from sgcap_jax._runtime.terminal import escaped

if TYPE_CHECKING:
  from ml_collections import ConfigDict

  from sgcap_jax.experiment import ParserRun, Run


def print_json(value: object, indent: int | None = 1) -> None:
  print_lines([_json_text(value, indent)])


def _json_text(value: object, indent: int | None = 1) -> str:
  return json.dumps(value, indent=indent, ensure_ascii=False)


def print_lines(lines: Iterable[str]) -> None:
  if hosts.is_leader():
    print(escaped("\n".join(lines)), flush=True)


def closing_lines(run: "Run | ParserRun") -> Iterator[str]:
  """Yields what `train` prints at its end: a few captions, and the test scores."""
  from sgcap_jax.experiment import Run

  if not sys.stdout.isatty():
    yield _json_text(run.scores("test"))
  if isinstance(run, Run):
    results = run.results("test")
    for image_id in itertools.islice(results.captions, run.config.evaluate.show):
      caption = {"caption": results.captions[image_id]}
      yield from _image_lines(image_id, caption, results.references[image_id])
  if sys.stdout.isatty():
    scores = {"Validation": run.scores("val")} if isinstance(run, Run) else {}
    yield from _score_table(scores | {"Test": run.scores("test")})
    yield from _next_steps(run.workdir, run.config)


def _score_table(by_split: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
  """Yields a row for each metric with a column for each split, and then any notes."""
  from sgcap_jax.metrics import SCORES

  test = by_split["Test"]
  names = [name for name in test if name in SCORES or name.endswith("/R@50")]
  yield f"\n{'':14}" + "".join(f"{split:>12}" for split in by_split)
  yield f"{'Images':14}" + "".join(f"{x['images']:12,}" for x in by_split.values())
  for name in names:
    cells = (f"{x[name]:12.3f}" if name in x else f"{'':12}" for x in by_split.values())
    yield f"{name:14}{''.join(cells)}"
  yield from _remarks(test)


def _remarks(scores: Mapping[str, Any]) -> Iterator[str]:
  """Yields a line for each metric that could not run, then any notes in `scores`."""
  for name, why in scores.get("unavailable", {}).items():
    yield f"{name} did not run: {why}."
  yield from scores.get("notes", ())


def _next_steps(workdir: Path, config: "ConfigDict") -> Iterator[str]:
  """Yields the commands that a user is likely to want after training."""
  flag = shlex.quote(f"--workdir={workdir}")
  yield f"\nAll the scores are in {workdir / 'results'}. Next, you could run:"
  if config.job == "parsing":
    yield f"  sgcap parse {flag} PHOTO.jpg --draw=drawn"
  else:
    if "files" not in (config.regions.source, config.graphs.source):
      yield f"  sgcap caption {flag} PHOTO.jpg --draw=drawn"
    yield f"  sgcap report {flag} --out=report.html"
  yield f"  sgcap export {flag} --out=my_model"


def comparison_lines(comparison: Mapping[str, Any]) -> Iterator[str]:
  """Yields a row for each metric of two systems, and then example captions."""
  yield f"{'':8}{'A':>8}{'B':>8}{'A - B':>9}{'95% interval':>21}{'p':>8}  Better"
  for name, x in comparison.items():
    if isinstance(x, dict) and "interval" in x:
      interval = "{:+.3f} to {:+.3f}".format(*x["interval"])
      yield (
        f"{name:8}{x['a']:8.3f}{x['b']:8.3f}{x['difference']:+9.3f}{interval:>21}"
        f"{x['p']:8.4f}  {(x['better'] or '-').upper()}"
      )
  images = comparison["images"]
  yield f"\nThe intervals cover the choice of {images:,} images, not of seeds."
  yield from _remarks(comparison)
  for row in comparison["examples"]:
    captions = {
      f"{x.upper()} ({cider:.2f})": row[x]
      for x, cider in zip("ab", row["CIDEr"], strict=True)
    }
    yield from _image_lines(row["image_id"], captions, row["references"][:2])


def _image_lines(
  image_id: str, captions: Mapping[str, str], references: Iterable[str]
) -> list[str]:
  rows = [*captions.items(), *(("reference", text) for text in references)]
  texts = (f"  {name + ':':<12}{' '.join(text.split())}" for name, text in rows)
  return ["", f"Image {image_id}", *texts]
