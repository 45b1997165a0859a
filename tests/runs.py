"""Whole runs, small enough for a test."""

import contextlib
import json
import os

import jax
import pytest

from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.prepare import fit_grounder

# For a costly case whose code another case runs too.
exhaustive = pytest.mark.skipif(
  os.environ.get("SGCAP_TEST_SLOW") != "all", reason="set SGCAP_TEST_SLOW=all"
)
TINY = {
  "data.scenes": 70,
  "data.val_fraction": 0.16,  # Enough images to choose a checkpoint by.
  "data.min_count": 1,
  "graphs.min_count": 1,
  "graphs.source": "files",
  "graphs.max_relations": 2,
  "regions.source": "grid",
  "regions.image_size": 32,
  "vectors.width": 8,
  "model.hidden": 16,
  "model.attention": 8,
  "model.dropout": 0.1,
  "model.encoder.hidden": 8,
  "model.encoder.layers": 1,
  "model.triple_encoder.pooling": "mean",
  "train.batch_size": 8,
  "train.log_every": 1,
  "train.dtype": "float32",
  "train.cross_entropy.epochs": 3,
  "train.cross_entropy.learning_rate": 0.03,
  "train.cross_entropy.validate_every": 2,
  "train.self_critical.epochs": 1,
  "train.self_critical.learning_rate": 3e-4,
  "train.self_critical.task.temperature": 1,
  "evaluate.metrics": "CIDEr",
  "evaluate.batch_size": 8,  # The splits' batches are then alike, and compile once.
}


def flags(settings):
  return [f"--config.{key}={value}" for key, value in settings.items()]


def command(workdir, settings=()):
  settings = TINY | dict(settings)
  return ["--config=configs/demo.py", f"--workdir={workdir}", *flags(settings)]


def tiny_config(settings=()):
  demo = configs.from_file("configs/demo.py")
  return configs.override(demo, TINY | dict(settings))


def read(path):
  return json.loads(path.read_bytes())


def edit(path, change):
  """Calls `change` on the contents of a JSON file, and writes them back."""
  change(content := read(path))
  write(path, content)


def contents(folder):
  return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def logged(workdir, name, stage):
  rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
  return [row[name] for row in rows if row["stage"] == stage and name in row]


def write(path, value):
  path.parent.mkdir(parents=True, exist_ok=True)
  path.write_text(json.dumps(value))
  return path


@contextlib.contextmanager
def noting_programs(names):
  """Adds to `names` each program that is compiled, or fetched from the cache."""

  def note(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration"):
      names.append(fun_name)

  jax.monitoring.register_event_duration_secs_listener(note)
  try:
    yield
  finally:
    jax.monitoring.unregister_event_duration_listener(note)


@contextlib.contextmanager
def brief_grounder():
  """A random detector has little to teach. `test_grounder.py` tests what is learned."""
  with pytest.MonkeyPatch.context() as patch:
    for name in ("_MENTIONS", "_ATTRIBUTES", "_RELATIONS"):
      patch.setattr(fit_grounder, name, fit_grounder._Recipe(4, 4, 1, 3, 1e-3, 0))
    yield
