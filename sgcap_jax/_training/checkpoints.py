"""A stage's checkpoints. Every host has the whole state, so the leader saves alone."""

import concurrent.futures
import contextlib
import logging
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils.epath import Path

from sgcap_jax import _files, _hosts
from sgcap_jax._errors import UserError
from sgcap_jax._training.state import TrainState

_log = logging.getLogger(__name__)


class Checkpoints:
  """Keeps the two latest, and the best that each of them knew of.

  Saves go on in the background. Reading gives NumPy arrays, for any number of devices.
  """

  def __init__(self, directory: Path) -> None:
    self._directory = _files.absolute(str(directory))
    self._writer = concurrent.futures.ThreadPoolExecutor(1)
    self._saving: concurrent.futures.Future[None] | None = None
    self._previous: set[int] = set()  # The latest step, and its best.

  def steps(self) -> list[int]:
    """Those whose saving was finished, latest first."""
    return sorted(ocp.utils.checkpoint_steps(self._directory), reverse=True)

  def resume(self, like: TrainState) -> TrainState | None:
    """The latest whole state. Damaged ones after it are deleted, once it is found."""
    found = self._latest_whole(like) if _hosts.is_leader() else None
    step = _hosts.on_leader(lambda: int(found.step) if found else None)
    if step is None:
      return None
    state = found or self._restore(step, like, "state")
    self._previous = {step, int(state.best_step)}
    return state

  def save(self, state: TrainState) -> None:
    if _hosts.is_leader():
      self.check(waits=True)
      self._saving = self._writer.submit(self._write, jax.tree.map(np.array, state))

  def check(self, waits: bool = False) -> None:
    """Raises if the last save has failed."""
    if self._saving and (waits or self._saving.done()):
      saving, self._saving = self._saving, None
      saving.result()

  def close(self) -> None:
    self.check(waits=True)
    self._writer.shutdown()

  def best(self) -> tuple[float, int] | None:
    """The best validation score and its step, if there has been a validation."""
    steps = self.steps()
    notes = self._notes(steps[0]) if steps else {"best_step": 0}
    return (notes["best_score"], notes["best_step"]) if notes["best_step"] else None

  def params(self, step: int) -> Any:
    """The weights alone, for which no model or optimiser need be known."""
    with self._reading(step) as (orbax, path):
      shapes = orbax.metadata(path).item_metadata.tree["params"]
    return self._restore(step, {"params": shapes}, "params")["params"]

  def _latest_whole(self, like: TrainState) -> TrainState | None:
    damaged: dict[int, UserError] = {}
    for step in self.steps():
      try:
        state = self._restore(step, like, "state")
      except UserError as error:
        damaged[step] = error
        continue
      for bad, why in damaged.items():
        _log.warning("%s Falling back to step %d.", why.args[0], step)
        (self._directory / str(bad)).rmtree()
      return state
    if damaged:
      raise UserError(
        f"{damaged[max(damaged)].args[0]} No earlier one is whole. Restore it from a "
        f"copy, or delete {self._directory} to train that stage again."
      )
    return None

  def _restore(self, step: int, like: Any, part: str) -> Any:
    item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
    args = ocp.args.PyTreeRestore(item, as_numpy, partial_restore=part == "params")
    expected = self._notes(step)["checksums"][part]
    with self._reading(step) as (orbax, path):
      tree = orbax.restore(path, args=args)
      if _checksum(tree) != expected:
        raise ValueError("its contents do not match their checksum")
    return tree

  def _notes(self, step: int) -> dict[str, Any]:
    with self._reading(step) as (orbax, path):
      notes = orbax.metadata(path).custom_metadata
      return {name: notes[name] for name in ("best_step", "best_score", "checksums")}

  @contextlib.contextmanager
  def _reading(self, step: int) -> Iterator[tuple[ocp.Checkpointer, Path]]:
    path = self._directory / str(step)
    try:
      with _checkpointer() as orbax:
        yield orbax, path
    except Exception as error:  # Orbax and TensorStore raise many kinds.
      raise UserError(
        f"The checkpoint {path} is damaged or cannot be read ({_gist(error)})."
      ) from error

  def _write(self, state: TrainState) -> None:
    step, best = int(state.step), int(state.best_step)
    path = self._directory / str(step)
    notes = {
      "best_step": best,
      "best_score": float(state.best_score) if best else None,
      "checksums": {"state": _checksum(state), "params": _checksum(state.params)},
    }
    try:
      with _checkpointer() as orbax:
        args = ocp.args.PyTreeSave(state)
        orbax.save(path, args=args, force=True, custom_metadata=notes)
    except Exception as error:
      raise UserError(
        f"Cannot save {path} ({_gist(error)}). Earlier checkpoints are whole: once "
        "that is mended, the same command goes on from the latest."
      ) from error
    kept, self._previous = {step, best, *self._previous}, {step, best}
    for old in _files.children(self._directory):
      number, _, ending = old.name.partition(".")
      is_unfinished = ending.startswith("orbax-checkpoint-tmp")
      if number.isdecimal() and (is_unfinished or not (ending or int(number) in kept)):
        old.rmtree()


def hide_echoes() -> None:
  """A failed save is told once. Orbax would add a traceback for each of its arrays."""

  def unraisable(event: Any) -> None:
    if str(event.exc_value) != "Event loop is closed":
      sys.__unraisablehook__(event)

  sys.unraisablehook = unraisable
  logging.getLogger("absl").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
  return not (record.exc_info and "orbax" in record.pathname)


def _checkpointer() -> contextlib.closing[ocp.Checkpointer]:
  """One that waits for no other host, and makes no further copy of the state."""
  me = ocp.multihost.process_index()
  alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
  in_place = ocp.type_handlers.create_type_handler_registry(
    (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
    (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # or Orbax warns
  )
  handler = ocp.PyTreeCheckpointHandler(
    multiprocessing_options=alone, type_handler_registry=in_place, use_compression=False
  )
  return contextlib.closing(ocp.Checkpointer(handler, multiprocessing_options=alone))


def _checksum(tree: Any) -> int:
  total = 0
  for leaf in jax.tree.leaves(tree):
    total = zlib.crc32(np.ravel(leaf).view(np.uint8).data, total)
  return total


def _gist(error: BaseException) -> str:
  """The first cause, without TensorStore's list of sources."""
  while error.__cause__:
    error = error.__cause__
  return " ".join(str(error).partition(" [source locations")[0].split())[:400]
