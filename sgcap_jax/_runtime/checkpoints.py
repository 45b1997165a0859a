"""A stage's checkpoints. Every host has the whole state, so the leader saves alone."""

import concurrent.futures
import contextlib
import logging
import pathlib
import re
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import hosts, storage
from sgcap_jax._runtime.quiet_imports import ocp

_log = logging.getLogger(__name__)
_STEP = re.compile(r"0|[1-9][0-9]*")
# Orbax globs a path, and TensorStore reads a backslash as a separator.
_PLAIN_PATH = re.compile(r"[\w/:. ,=+@~()-]*", re.ASCII)


class _Saveable(Protocol):
  """A pytree such as `training.TrainState`."""

  params: Params
  step: jax.Array
  best_step: jax.Array
  best_score: jax.Array


State = TypeVar("State", bound=_Saveable)


class _Notes(NamedTuple):
  """What is saved beside the arrays."""

  best_step: int  # 0 before the first validation
  best_score: float | None
  checksums: dict[str, int]
  owner: str | None = None


class Checkpoints:
  """Keeps the two latest, and the best that each of them knew of.

  Saves go on in the background. Reading gives NumPy arrays, for any number of devices.

  Args:
    directory: of the stage.
    owner: saved with each, to tell them from another run's.
  """

  def __init__(self, directory: Path, owner: str | None = None) -> None:
    self._owner = owner
    self._directory = storage.absolute(str(directory))
    self._writer = concurrent.futures.ThreadPoolExecutor(1)
    self._saving: concurrent.futures.Future[None] | None = None
    self._previous: set[int] = set()  # The latest step, and its best.

  def steps(self) -> list[int]:
    """The steps whose saving was finished, latest first."""
    numbered = (x for x in storage.children(self._directory) if _STEP.fullmatch(x.name))
    finished = (
      x for x in numbered if x.is_dir() and ocp.utils.is_checkpoint_finalized(x)
    )
    return sorted((int(path.name) for path in finished), reverse=True)

  def owners(self) -> dict[int, str | None]:
    """The owner of each checkpoint that opens, by step, latest first."""
    found = {}
    for step in self.steps():
      with contextlib.suppress(UserError):
        found[step] = self._opened(step).owner
    return found

  def set_aside(self) -> None:
    """Renames them all, so that the stage starts again and nothing is deleted."""
    for step in self.steps():
      path = self._directory / str(step)
      path.rename(aside := self._directory / f"{step}.damaged-{uuid.uuid4().hex[:6]}")
      _log.warning("The checkpoint %s is damaged, and is now %s.", path, aside.name)

  def resume(self, like: State) -> State | None:
    """The latest whole state. Damaged ones after it are deleted, once it is found."""
    found = self._latest_whole(like) if hosts.is_leader() else None
    step = hosts.on_leader(lambda: int(found.step) if found else None)
    if step is None:
      return None
    state = found or self._restore(step, like, "state")
    self._previous = {step, int(state.best_step)}
    return state

  def save(self, state: _Saveable) -> None:
    if hosts.is_leader():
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
    """The best validation score and its step, as the latest that opens has them."""
    for step in self.steps():
      try:
        best_step, best_score, *_ = self._opened(step)
      except UserError as error:
        _log.warning("%s It is passed over.", error)
      else:
        return None if best_score is None else (best_score, best_step)
    return None

  def params(self, step: int) -> Params:
    """The weights alone, for which no model or optimiser need be known."""
    with self._reading(step) as (orbax, path):
      shapes = orbax.metadata(path).item_metadata.tree["params"]
    return self._restore(step, {"params": shapes}, "params")["params"]

  def checksum(self, step: int) -> int:
    """The checksum of a step's weights."""
    return self._notes(step).checksums["params"]

  def _latest_whole(self, like: State) -> State | None:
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

  def _restore(self, step: int, like: PyTree, part: str) -> PyTree:
    args = _restore_args(like, is_part=part == "params")
    expected = self._notes(step).checksums[part]
    with self._reading(step) as (orbax, path):
      tree = orbax.restore(path, args=args)
      if _checksum(tree) != expected:
        raise ValueError("its contents do not match their checksum")
    return tree

  def _opened(self, step: int) -> _Notes:
    """Its notes, once one array has been read too."""
    with self._reading(step) as (orbax, path):
      orbax.restore(path, args=_restore_args({"step": np.int32(0)}, is_part=True))
    return self._notes(step)

  def _notes(self, step: int) -> _Notes:
    with self._reading(step) as (orbax, path):
      return _Notes(**orbax.metadata(path).custom_metadata)

  @contextlib.contextmanager
  def _reading(self, step: int) -> Iterator[tuple[ocp.Checkpointer, Path]]:
    path = self._directory / str(step)
    try:
      with _checkpointer(self._directory) as (orbax, directory):
        yield orbax, directory / str(step)
    except Exception as error:  # Orbax and TensorStore raise many kinds.
      raise UserError(
        f"The checkpoint {path} is damaged or cannot be read ({_gist(error)})."
      ) from error

  def _write(self, state: _Saveable) -> None:
    step, best = int(state.step), int(state.best_step)
    path = self._directory / str(step)
    checksums = {"state": _checksum(state), "params": _checksum(state.params)}
    score = float(state.best_score) if best else None
    notes = _Notes(best, score, checksums, self._owner)._asdict()
    try:
      self._directory.mkdir(parents=True, exist_ok=True)
      with _checkpointer(self._directory) as (orbax, directory):
        args = ocp.args.PyTreeSave(state)
        orbax.save(directory / str(step), args=args, force=True, custom_metadata=notes)
      self._opened(step)  # No earlier one is deleted before this one is known to open.
    except Exception as error:
      raise UserError(
        f"Cannot save {path} ({_gist(error)}). Earlier checkpoints are whole: once "
        "that is mended, the same command goes on from the latest."
      ) from error
    kept, self._previous = {step, best, *self._previous}, {step, best}
    for old in storage.children(self._directory):
      number, _, ending = old.name.partition(".")
      is_unfinished = f".{ending}".startswith(ocp.utils.TMP_DIR_SUFFIX)
      if number.isdecimal() and (is_unfinished or not (ending or int(number) in kept)):
        old.rmtree()


def _restore_args(like: PyTree, is_part: bool) -> ocp.args.PyTreeRestore:
  item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
  as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
  return ocp.args.PyTreeRestore(item, as_numpy, partial_restore=is_part)


@contextlib.contextmanager
def _checkpointer(directory: Path) -> Iterator[tuple[ocp.Checkpointer, Path]]:
  """Yields one, and a name for the directory that it does not misread.

  It waits for no other host, and makes no further copy of the state.
  """
  is_odd = not _PLAIN_PATH.fullmatch(str(directory))
  is_remote = storage.is_remote(directory)
  me = ocp.multihost.process_index()
  alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
  in_place = ocp.type_handlers.create_type_handler_registry(
    (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
    (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # or Orbax warns
  )
  handler = ocp.PyTreeCheckpointHandler(
    multiprocessing_options=alone,
    type_handler_registry=in_place,
    use_compression=False,
    use_ocdbt=not (is_odd and is_remote),  # Only that format is saved by a glob.
  )
  with contextlib.ExitStack() as stack:
    if is_odd and not is_remote:
      link = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()), "stage")
      link.symlink_to(directory)
      directory = Path(link)
    orbax = ocp.Checkpointer(handler, multiprocessing_options=alone)
    yield stack.enter_context(contextlib.closing(orbax)), directory


def _checksum(tree: PyTree) -> int:
  total = 0
  for leaf in jax.tree.leaves(tree):
    total = zlib.crc32(np.ravel(leaf).view(np.uint8).data, total)
  return total


def _gist(error: BaseException) -> str:
  """The first cause, without TensorStore's list of sources."""
  while error.__cause__:
    error = error.__cause__
  return " ".join(str(error).partition(" [source locations")[0].split())[:400]
