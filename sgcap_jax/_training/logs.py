"""Writes a stage's metrics to `metrics.jsonl`, TensorBoard and a progress bar."""

import collections
import json
import math
import sys
from pathlib import Path
from typing import Any

import jax
import tensorboardX
import tqdm

from sgcap_jax import _files
from sgcap_jax._errors import UserError

METRICS = "metrics.jsonl"


class Logs:
  """Metrics wait on the device until they are ready, so logging holds up no step."""

  def __init__(self, workdir: Path, stage: str, start: int, steps: int) -> None:
    self._stage = stage
    self._path = workdir / METRICS
    self._forget_after(start)
    self._pending: collections.deque[tuple[int, Any]] = collections.deque()
    self._board = tensorboardX.SummaryWriter(
      str(workdir / "tensorboard" / stage), purge_step=start + 1
    )
    self._bar = tqdm.tqdm(
      desc=stage,
      total=steps,
      initial=start,
      unit="step",
      smoothing=0.05,
      mininterval=0.5 if sys.stderr.isatty() else 10,
    )

  def advance(self) -> None:
    """Counts a step, and writes whatever has become ready."""
    self._bar.update()
    while self._pending and self._pending[0][1]["loss"].is_ready():
      self._write(*self._pending.popleft())

  def add(self, step: int, metrics: dict[str, Any]) -> None:
    self._pending.append((step, metrics))

  def flush(self) -> None:
    while self._pending:
      self._write(*self._pending.popleft())
    self._board.flush()

  def close(self) -> None:
    self._bar.close()
    self._board.close()

  def check_finite(self, step: int, metrics: dict[str, Any]) -> dict[str, float]:
    values = {name: float(value) for name, value in jax.device_get(metrics).items()}
    if not all(map(math.isfinite, values.values())):
      raise UserError(
        f"Training diverged by step {step} of {self._stage}: {values}. Nothing was "
        f"saved after that. Lower train.{self._stage}.learning_rate, in a new workdir."
      )
    return values

  def _write(self, step: int, metrics: dict[str, Any]) -> None:
    values = self.check_finite(step, metrics)
    with self._path.open("a") as file:
      file.write(json.dumps({"stage": self._stage, "step": step, **values}) + "\n")
    for name, value in values.items():
      self._board.add_scalar(f"{self._stage}/{name}", value, step)
    shown = {
      name: f"{values[name]:.3f}" for name in ("loss", "reward") if name in values
    }
    self._bar.set_postfix(shown, refresh=False)

  def _forget_after(self, step: int) -> None:
    """Drops rows that a resumed run will write again, and any torn last line."""
    lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
    rows = map(json.loads, lines)
    kept = [row for row in rows if row["stage"] != self._stage or row["step"] <= step]
    with _files.replacing(self._path) as scratch:
      scratch.write_text("".join(json.dumps(row) + "\n" for row in kept))
