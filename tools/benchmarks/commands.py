"""Times whole commands, each in a new process, in one checkout or two in turn."""

import compileall
import csv
import dataclasses
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import config_flags

from benchmarks import phases

Figures = dict[str, float]
_SETTLE_SECONDS = 3  # The package caches nothing about a file that is newer than this.
_CELLS, _WIDTH = 49, 768  # of the default backbone's grid
_STAGES = "cross_entropy", "self_critical"
_TINY = {
  "regions.backbone": "tiny",
  "regions.image_size": 32,
  "train.max_steps": 2,
  "evaluate.metrics": "CIDEr",
}
_TINY_DEMO = {"data.scenes": 60, "train.max_steps": 2, "parser.train.max_steps": 2}


class Data:
  """The files that every checkout reads, made from a folder in COCO's layout."""

  def __init__(self, coco: Path, folder: Path, is_tiny: bool) -> None:
    from sgcap_jax import data

    self.coco, self.is_tiny = coco.resolve(), is_tiny
    self.few, self.many, self.features = (folder / x for x in ("few", "many", "grids"))
    self._captions = {
      Path(x.path): x.captions for x in data.read_captions(self.coco) if x.path
    }
    photos = [*self._captions]
    few, many = (40, 8) if is_tiny else (200, 1000)
    _copy(photos[:few], self.few)
    _copy(photos[:many], self.many)
    with (self.few / "captions.csv").open("w", newline="", encoding="utf-8") as file:
      rows = ((x.name, text) for x in photos[:few] for text in self._captions[x])
      csv.writer(file).writerows([("file_name", "caption"), *rows])
    self.photo = self.few / photos[0].name
    time.sleep(_SETTLE_SECONDS)

  def write_features(self) -> None:
    """Writes random grids for all photographs, whose extraction would take hours."""
    import numpy as np

    if not self.features.exists():
      self.features.mkdir()
      rng = np.random.default_rng(0)
      for photo in self._captions:
        grid = rng.standard_normal((_CELLS, 8 if self.is_tiny else _WIDTH), np.float32)
        np.save(self.features / photo.stem, grid.astype(np.float16))
      time.sleep(_SETTLE_SECONDS)


def _copy(photos: Sequence[Path], folder: Path) -> None:
  folder.mkdir(parents=True)
  for photo in photos:
    shutil.copyfile(photo, folder / photo.name)


@dataclasses.dataclass
class Checkout:
  """A checkout's commands. It has its own prepared data, runs and compiled programs."""

  path: Path
  folder: Path
  data: Data
  graphs: str  # `graphs.source`, for all but the demo
  done: dict[str, Figures] = dataclasses.field(default_factory=dict)

  def once(self, name: str) -> Figures:
    """Runs the wait `name` unless it has run, as when another needs its files."""
    if name not in self.done:
      self.done[name] = WAITS[name](self)
    return self.done[name]

  def demo(self) -> Figures:
    settings = _TINY_DEMO if self.data.is_tiny else {}
    return self._train("demo", "--config=demo.py", *config_flags.of(settings))

  def prepare(self) -> Figures:
    return self._sgcap("prepare", *self._custom)

  def train_few(self) -> Figures:
    self.once("prepare")
    return self._train("few", *self._custom)

  def train_finished(self) -> Figures:
    self.once("train_few")
    return self._sgcap(*self._custom, "--workdir=few")

  def train_many(self) -> Figures:
    """Two epochs of each of `coco.py:small`'s stages, on random grids."""
    self.data.write_features()
    settings = (_TINY if self.data.is_tiny else {}) | {
      "data.root": self.data.coco,
      "regions.source": "files",
      "regions.files": self.data.features,
      "regions.count": _CELLS,
      "graphs.source": "captions",
      "train.cross_entropy.epochs": 2,
      "train.self_critical.epochs": 2,
    }
    flags = "--config=coco.py:small", *config_flags.of(settings)
    self._sgcap("prepare", *flags)
    return self._train("many", *flags)

  def caption_first(self) -> Figures:
    return self._on_run("caption", self.data.photo)

  def caption(self) -> Figures:
    self.once("caption_first")
    return self._on_run("caption", self.data.photo)

  def caption_folder(self) -> Figures:
    return self._on_run("caption", self.data.many)

  def evaluate(self) -> Figures:
    return self._on_run("evaluate")

  def export(self) -> Figures:
    shutil.rmtree(self.folder / "export", ignore_errors=True)
    return self._on_run("export", "--out=export")

  def score(self) -> Figures:
    self.once("train_few")
    results = "--results=few/results/test/captions.json"
    return self._sgcap("score", results, f"--references={self.data.few}/captions.csv")

  def compare(self) -> Figures:
    self.once("train_few")
    return self._sgcap("compare", "few", "few")

  def page(self) -> Figures:
    """The wait from the start of `serve` to the first caption; and a second one's."""
    self.once("train_few")
    if not (self.path / "docs" / "serving.md").exists():
      return {}  # This checkout has no page.
    began, ends = time.perf_counter(), []
    with self._start("serve", "--workdir=few", "--port=0") as server:
      try:
        matches = (
          re.search(r"http://127\.0\.0\.1:\d+", x) for x in server.stdout or ()
        )
        address = next(filter(None, matches))[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for photo in sorted(self.data.many.iterdir())[:2]:
          opener.open(f"{address}/api/photos", photo.read_bytes()).close()
          ends.append(time.perf_counter())
      finally:
        server.kill()
    return {"seconds": ends[0] - began, "next_photo": ends[1] - ends[0]}

  @property
  def _custom(self) -> list[str]:
    settings = {"data.root": self.data.few, "graphs.source": self.graphs}
    if self.graphs == "captions":  # Both sides then run the same stages.
      settings["train.self_critical.epochs"] = 2
    tiny = _TINY if self.data.is_tiny else {}
    return ["--config=custom.py", *config_flags.of(settings | tiny)]

  def _on_run(self, command: str, *arguments: object) -> Figures:
    self.once("train_few")
    return self._sgcap(command, "--workdir=few", *arguments)

  def _train(self, workdir: str, *flags: str) -> Figures:
    """Trains, and adds the run's CIDEr and the seconds of each of its stages."""
    figures, run = self._sgcap(*flags, f"--workdir={workdir}"), self.folder / workdir
    for split in ("val", "test"):
      scores = json.loads((run / "results" / split / "scores.json").read_bytes())
      figures[f"{split}_CIDEr"] = scores["CIDEr"]
    seconds = json.loads(min(run.glob("logs/*.json")).read_bytes())["seconds"]
    return figures | {x: seconds.get(x, 0) for x in _STAGES}

  def _sgcap(self, *arguments: object) -> Figures:
    began = time.perf_counter()
    with self._start(*arguments) as process:
      log = [(time.perf_counter(), line) for line in process.stdout or ()]
    seconds = time.perf_counter() - began
    if process.returncode:
      command, text = shlex.join(map(str, arguments)), "".join(x for _, x in log)
      sys.exit(f"In {self.path}, `sgcap {command}` failed:\n{text[-2000:]}")
    split = json.loads((self.folder / "phases.json").read_bytes())
    return {"seconds": seconds} | split | last_epochs(log)

  def _start(self, *arguments: object) -> "subprocess.Popen[str]":
    command = sys.executable, phases.__file__, self.path, "phases.json", *arguments
    return subprocess.Popen(
      [*map(str, command)],
      cwd=self.folder,
      env=_environment(self.folder),
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      text=True,
    )


_ONCE = (
  *(Checkout.demo, Checkout.prepare, Checkout.train_few, Checkout.caption_first),
  *(Checkout.caption_folder, Checkout.train_many, Checkout.page),
)
_REPEATED = (
  *(Checkout.train_finished, Checkout.caption, Checkout.evaluate),
  *(Checkout.score, Checkout.compare, Checkout.export),
)
WAITS: dict[str, Callable[[Checkout], Figures]] = {
  wait.__name__: wait for wait in (*_ONCE, *_REPEATED)
}


def last_epochs(log: Sequence[tuple[float, str]]) -> Figures:
  """Returns the seconds between each stage's last two validations in a timed log.

  They hold an epoch's steps, a validation and a checkpoint, and nothing is compiled.
  """
  figures = {}
  for stage in _STAGES:
    validation = re.compile(rf"{stage}, step \d+: validation score")
    times = [when for when, line in log if validation.search(line)]
    if len(times) > 1:
      figures[f"{stage}_epoch"] = times[-1] - times[-2]
  return figures


def _environment(folder: Path) -> dict[str, str]:
  """Gives a checkout empty caches, but for Hugging Face's downloads."""
  cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
  return {"HF_HOME": str(cache / "huggingface"), **os.environ} | {
    "XDG_CACHE_HOME": str(folder / "cache"),
    "JAX_COMPILATION_CACHE_DIR": str(folder / "cache" / "xla"),
    "TFDS_DATA_DIR": str(folder / "prepared"),
  }


def measure(
  paths: Sequence[Path], names: Sequence[str], data: Data, graphs: str, rounds: int
) -> dict[str, list[Figures]]:
  """Returns each wait's figures for each checkout. A short wait's are medians."""
  checkouts = []
  for number, path in enumerate(paths):
    compileall.compile_dir(path / "sgcap_jax", quiet=1)  # As an installation would.
    (folder := data.few.parent / f"checkout{number}").mkdir()
    checkouts.append(Checkout(path.resolve(), folder, data, graphs))
  results = {}
  for name in names:
    print(f"Timing {name}.", file=sys.stderr)
    turns = [[checkout.once(name)] for checkout in checkouts]
    for _ in range(rounds - 1 if WAITS[name] in _REPEATED else 0):
      for checkout, figures in zip(checkouts, turns, strict=True):
        figures.append(WAITS[name](checkout))
    results[name] = [
      {key: statistics.median(x[key] for x in figures) for key in figures[0]}
      for figures in turns
    ]
    print(table({name: results[name]}), file=sys.stderr)
  return results


def table(results: Mapping[str, Sequence[Figures]]) -> str:
  """Gives a line of seconds for each wait and checkout, and their ratio."""
  columns = ("seconds", *phases.PHASES)
  lines = [f"{'':16}" + "".join(f"{x:>11}" for x in (*columns, "ratio"))]
  for name, (ours, *others) in results.items():
    for label, figures in [(name, ours), *(("  beside", x) for x in others if x)]:
      cells = [f"{figures[x]:.1f}" if x in figures else "" for x in columns]
      cells.append(
        "" if figures is ours else f"{figures['seconds'] / ours['seconds']:.2f}"
      )
      more = (f"  {key} {x:.3f}" for key, x in figures.items() if key not in columns)
      lines.append(f"{label:16}" + "".join(f"{x:>11}" for x in cells) + "".join(more))
  return "\n".join(lines)
