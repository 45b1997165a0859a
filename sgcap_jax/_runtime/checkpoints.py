"""Saves and restores the checkpoints of a training stage.

Every host has the whole state, so host 0 saves it alone.
"""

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
from sgcap_jax._runtime import hardware, hosts, storage, terminal

with terminal.root_logger_kept():
  import orbax.checkpoint as ocp

_log = logging.getLogger(__name__)
_STEP = re.compile(r"0|[1-9][0-9]*")
# Only these paths are safe for Orbax, which globs a path and splits it at "\".
_PLAIN_PATH = re.compile(r"[\w/:. ,=+@~()-]*", re.ASCII)


class _Saveable(Protocol):
  """A training state that can be checkpointed, such as `training.TrainState`."""

  params: Params
  step: jax.Array
  best_step: jax.Array
  best_score: jax.Array


State = TypeVar("State", bound=_Saveable)


class _Notes(NamedTuple):
  """The metadata that a checkpoint holds beside its arrays."""

  best_step: int  # 0 before the first validation
  best_score: float | None
  checksums: dict[str, int]
  owner: str | None = None


class Checkpoints:
  """Saves and restores the checkpoints of one training stage.

  It keeps the two latest checkpoints, and whichever was the best when each of those two
  was saved. Saving runs in the background. Restoring gives NumPy arrays, which suit any
  number of devices.

  Args:
    directory: the stage's folder.
    owner: the id of the training run, which is saved in each checkpoint.
  """

  def __init__(self, directory: Path, owner: str | None = None) -> None:
    self._owner = owner
    self._directory = storage.absolute(str(directory))
    self._writer = concurrent.futures.ThreadPoolExecutor(1)
    self._saving: concurrent.futures.Future[None] | None = None
    self._previous: set[int] = set()  # The last saved step, and the best step then.

  def steps(self) -> list[int]:
    """Returns the steps whose checkpoints were saved completely, latest first."""
    numbered = (x for x in storage.children(self._directory) if _STEP.fullmatch(x.name))
    folders = (path for path in numbered if path.is_dir())
    finished = filter(ocp.utils.is_checkpoint_finalized, folders)
    return sorted((int(path.name) for path in finished), reverse=True)

  def owners(self) -> dict[int, str | None]:
    """Maps each readable checkpoint's step, latest first, to its run's id."""
    owners = {}
    for step in self.steps():
      with contextlib.suppress(UserError):
        owners[step] = self._verified_notes(step).owner
    return owners

  def set_aside(self) -> None:
    """Renames every checkpoint to `STEP.damaged-*`, so that training starts afresh."""
    for step in self.steps():
      path = self._directory / str(step)
      name = f"{step}.damaged-{uuid.uuid4().hex[:6]}"
      path.rename(self._directory / name)
      _log.warning("The checkpoint %s is damaged, and was renamed %s.", path, name)

  def resume(self, like: State) -> State | None:
    """Restores the latest undamaged state, with the structure and shapes of `like`."""
    latest = self._latest_undamaged(like) if hosts.is_leader() else None
    step = hosts.on_leader(lambda: int(latest.step) if latest else None)
    if step is None:
      return None
    state = latest or self._restore(step, like, "state")
    self._previous = {step, int(state.best_step)}
    return state

  def save(self, state: _Saveable) -> None:
    """Starts to save `state`, whose arrays the next training step may overwrite.

    They are copied on their device if it has room, so that no step waits while they
    travel to the host.
    """
    if hosts.is_leader():
      self.check(waits=True)
      self._saving = self._writer.submit(self._write, [_copied(state)])

  def check(self, waits: bool = False) -> None:
    """Raises if the last background save failed. With `waits`, waits for it first."""
    if self._saving and (waits or self._saving.done()):
      saving, self._saving = self._saving, None
      saving.result()

  def close(self) -> None:
    self.check(waits=True)
    self._writer.shutdown()

  def best(self) -> tuple[float | None, int] | None:
    """Returns the best validation score and its step, as of the latest checkpoint.

    Only weights that are never trained are saved at step 0. They need no score.
    """
    for step in self.steps():
      try:
        best_step, best_score, *_ = self._verified_notes(step)
      except UserError as error:
        _log.warning("%s It is passed over.", error)
      else:
        return None if step and best_score is None else (best_score, best_step)
    return None

  def params(self, step: int) -> Params:
    """Restores only the weights saved at `step`. It needs no model or optimiser."""
    with self._reading(step) as (orbax, path):
      shapes = orbax.metadata(path).item_metadata.tree["params"]
    return self._restore(step, {"params": shapes}, "params")["params"]

  def checksum(self, step: int) -> int:
    """Returns the checksum of a step's weights."""
    return self._notes(step).checksums["params"]

  def _latest_undamaged(self, like: State) -> State | None:
    """Restores the latest checkpoint that is undamaged, and deletes any later ones."""
    damaged: dict[int, UserError] = {}
    for step in self.steps():
      try:
        state = self._restore(step, like, "state")
      except UserError as error:
        damaged[step] = error
        continue
      for damaged_step, reason in damaged.items():
        _log.warning("%s Falling back to step %d.", reason, step)
        (self._directory / str(damaged_step)).rmtree()
      return state
    if damaged:
      raise UserError(
        f"{damaged[max(damaged)]} No earlier one is whole. Restore it from a "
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

  def _verified_notes(self, step: int) -> _Notes:
    """Reads a checkpoint's metadata, and one array to check that it is readable."""
    with self._reading(step) as (orbax, path):
      orbax.restore(path, args=_restore_args({"step": np.int32(0)}, is_part=True))
    return self._notes(step)

  def _notes(self, step: int) -> _Notes:
    # `orbax.metadata` would also open every array, which takes 300 times as long.
    with self._reading(step) as (_, path):
      return _Notes(**ocp.metadata.get_step_metadata(path).custom_metadata)

  @contextlib.contextmanager
  def _reading(self, step: int) -> Iterator[tuple[ocp.Checkpointer, Path]]:
    path = self._directory / str(step)
    try:
      with _checkpointer(self._directory) as (orbax, directory):
        yield orbax, directory / str(step)
    except Exception as error:  # Orbax and TensorStore raise errors of many types.
      raise UserError(
        f"The checkpoint {path} is damaged or cannot be read ({_root_cause(error)})."
      ) from error

  def _write(self, held: list[_Saveable]) -> None:
    """Saves a checkpoint, then deletes outdated and partly written checkpoints."""
    state = jax.tree.map(np.asarray, held.pop())  # This frees the copy on the device.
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
      self._verified_notes(step)  # It must be readable before older ones are deleted.
    except Exception as error:
      raise UserError(
        f"Cannot save {path} ({_root_cause(error)}). Earlier checkpoints are whole: "
        "mend the cause, and the same command goes on from the latest of them."
      ) from error
    kept = {step, best, *self._previous}
    self._previous = {step, best}
    for old in storage.children(self._directory):
      number, _, ending = old.name.partition(".")
      is_unfinished = f".{ending}".startswith(ocp.utils.TMP_DIR_SUFFIX)
      if number.isdecimal() and (is_unfinished or not (ending or int(number) in kept)):
        old.rmtree()


def _copied(state: State) -> State:
  """Copies a state. Of an array that every device holds, it takes this host's first."""
  size = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(state))
  has_room = hardware.has_room(jax.local_devices()[0], size)

  def copy(x: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    if has_room and isinstance(x, jax.Array) and x.is_fully_replicated:
      return jax.device_put(x.addressable_data(0), may_alias=False)
    return np.array(x)

  return jax.tree.map(copy, state)


def _restore_args(like: PyTree, is_part: bool) -> ocp.args.PyTreeRestore:
  item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
  as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
  return ocp.args.PyTreeRestore(item, as_numpy, partial_restore=is_part)


@contextlib.contextmanager
def _checkpointer(directory: Path) -> Iterator[tuple[ocp.Checkpointer, Path]]:
  """Yields an Orbax checkpointer, and a path to `directory` that is safe for Orbax.

  Orbax misreads characters such as "[", so a local folder may be reached by a symlink.
  The checkpointer waits for no other host, and makes no further copy of the state.
  """
  has_odd_name = not _PLAIN_PATH.fullmatch(str(directory))
  is_remote = storage.is_remote(directory)
  host = ocp.multihost.process_index()
  alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
  in_place = ocp.type_handlers.create_type_handler_registry(
    (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
    # Orbax warns if JAX's arrays have no handler.
    (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
  )
  handler = ocp.PyTreeCheckpointHandler(
    multiprocessing_options=alone,
    type_handler_registry=in_place,
    use_compression=False,
    use_ocdbt=not (has_odd_name and is_remote),  # Only OCDBT globs the path.
  )
  with contextlib.ExitStack() as stack:
    if has_odd_name and not is_remote:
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


def _root_cause(error: BaseException) -> str:
  """Returns the message of an error's root cause, without TensorStore's source list."""
  while error.__cause__:
    error = error.__cause__
  return " ".join(str(error).partition(" [source locations")[0].split())[:400]
