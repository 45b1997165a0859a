"""Connects the hosts of a job, so that they can exchange values and exit together.

Every host must call `gather`, and the functions built on it, in the same order. Values
pass through JAX's coordinator, since a device collective times out on a slow host.
"""

import contextlib
import itertools
import json
import logging
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import jax
from etils.epath import Path

from sgcap_jax._errors import UserError, explain, some
from sgcap_jax._runtime import storage

_log = logging.getLogger(__name__)
T = TypeVar("T")
DEAD_AFTER = 60  # By default, a host counts as dead if silent for this many seconds.
_FAILURE = "sgcap/failure"  # The first host to fail stores its error under this key.
_GRACE_SECONDS = 10  # A host has this long to tidy up once another has failed.
# A host waits this long for the others to join, as they may still be installing.
_JOIN_SECONDS = 1800
_NFS_CACHE_SECONDS = 65  # By default, NFS remembers "not found" for up to a minute.
_rounds = itertools.count()


def _state() -> Any:
  """Returns JAX's private state, whose `client` is the job's key-value store."""
  from jax._src import distributed

  return distributed.global_state


def index() -> int:
  return jax.process_index() if count() > 1 else 0


def count() -> int:
  """Returns the number of hosts.

  In a single process it does not start JAX, since that would reserve the GPU's memory.
  """
  return jax.process_count() if jax.distributed.is_initialized() else 1


def check_joined() -> None:
  """Raises if JAX sees several hosts but `jax.distributed` is not initialised.

  This can happen on a TPU pod, where every host would then act as host 0.
  """
  if jax.process_count() > count():
    raise UserError(
      f"These devices belong to {jax.process_count()} hosts, which have not joined one "
      "job. Start the command on all of them with --distributed or, in Python, call "
      "jax.distributed.initialize() first."
    )


def is_leader() -> bool:
  """Tells whether this is host 0, which makes decisions and writes the run's files."""
  return index() == 0


def share(items: Sequence[T]) -> Sequence[T]:
  """Returns the items that this host should work on."""
  return items[index() :: count()]


def gather(value: T) -> list[T]:
  """Returns a list of every host's JSON-serialisable `value`. It has no timeout."""
  if count() == 1:
    return [value]
  prefix = f"sgcap/{next(_rounds)}"
  _state().client.key_value_set(f"{prefix}/{index()}", json.dumps(value))
  values = []
  for host in range(count()):
    while (text := _get(f"{prefix}/{host}", seconds=0.5)) is None:
      if failure := _get(_FAILURE):
        raise UserError(failure)
    values.append(json.loads(text))
  return values


def wait() -> None:
  """Waits until every host has called this."""
  gather(None)


def on_leader(function: Callable[[], T]) -> T:
  """Calls `function` on host 0 alone. All hosts wait for it and get its value."""
  return cast(T, gather(function() if is_leader() else None)[0])


def check_same(values: Mapping[str, object], what: str) -> None:
  """Raises if `values` differ between hosts. `what` names them in the message."""
  first, *others = gather(dict(values))
  for host, other in enumerate(others, 1):
    if names := [k for k in sorted(first | other) if first.get(k) != other.get(k)]:
      raise UserError(
        f"Hosts 0 and {host} differ in {what}: {some(names)}. Give them all the same "
        "command and files."
      )


def blind_to(folder: Path, patience: float = 0) -> list[int]:
  """Lists the hosts that cannot see a test file that host 0 writes into `folder`.

  Each host waits up to `patience` seconds. If host 0 cannot write the file, all hosts
  are listed.
  """
  if count() == 1:
    return []
  probe = folder / on_leader(lambda: f".{uuid.uuid4().hex}.partial")

  def write() -> bool:
    with contextlib.suppress(UserError):
      storage.write_json(probe, None)
    return probe.exists()

  seen_by = gather(on_leader(write) and _appears(probe, patience))
  on_leader(lambda: seen_by[0] and probe.unlink())
  return [host for host, is_seen in enumerate(seen_by) if not is_seen]


def _appears(file: Path, seconds: float) -> bool:
  if seconds and not file.exists():
    folder = file.parent
    _log.warning("Waiting up to %d s to see host 0's files in %s.", seconds, folder)
  deadline = time.monotonic() + seconds
  while not file.exists() and time.monotonic() < deadline:
    time.sleep(1)
  return file.exists()


def check_shared(folder: Path, key: str) -> None:
  """Raises unless all hosts share `folder`. The message names the setting `key`."""
  if 0 in (blind := blind_to(folder, _NFS_CACHE_SECONDS)):
    raise UserError(f"{key} is {folder}, but host 0 cannot write there.")
  if blind:
    raise UserError(
      f"{key} is {folder}, but what host 0 writes there is not seen by host "
      f"{some(blind)}. Name a gs:// bucket, or a folder that all hosts mount."
    )


@contextlib.contextmanager
def joined(
  dead_after: int, coordinator: str | None, processes: int | None, process: int | None
) -> Iterator[None]:
  """Joins a multi-host job during the block. `coordinator=None` auto-detects it.

  If the block fails, the process exits, since JAX's shutdown would wait for the others.
  """
  # JAX's preemption service would swallow SIGTERM.
  jax.config.update("jax_enable_preemption_service", False)
  is_loopback = (coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
  try:
    jax.distributed.initialize(
      coordinator,
      processes,
      process,
      cluster_detection_method="deactivate" if coordinator else None,
      coordinator_bind_address=coordinator if is_loopback else None,
      initialization_timeout=_JOIN_SECONDS,
      heartbeat_timeout_seconds=dead_after,
    )
  except ValueError as error:
    raise UserError(
      f"--distributed found no TPU pod, Slurm job or other cluster ({error}) Give "
      "--coordinator, --num_processes and --process_id instead."
    ) from error
  _claim_idle_gpus()
  is_over = threading.Event()
  watcher = threading.Thread(target=_watch, args=(is_over,), daemon=True)
  watcher.start()
  try:
    yield
    wait()
  except BaseException as error:
    is_over.set()
    _fail(error)
  is_over.set()
  watcher.join()
  jax.distributed.shutdown()


def _claim_idle_gpus() -> None:
  """Lets a Slurm or MPI task use all GPUs of its machine, if it is the only task."""
  is_alone = os.environ.get("SLURM_STEP_NUM_NODES") == str(_state().num_processes)
  if local_tasks := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
    is_alone = local_tasks == "1"
  if is_alone and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
    for maker in ("cuda", "rocm"):
      jax.config.update(f"jax_{maker}_visible_devices", "all")


def _get(key: str, seconds: float = 0) -> str | None:
  """Reads `key` from JAX's key-value store, or returns None after `seconds`."""
  client = _state().client
  try:
    if seconds:
      return client.blocking_key_value_get(key, int(1000 * seconds))
    return client.key_value_try_get(key)
  except jax.errors.JaxRuntimeError as error:
    if str(error).startswith(("NOT_FOUND", "DEADLINE_EXCEEDED")):
      return None
    raise


def _watch(is_over: threading.Event) -> None:
  """Ends this process if another host fails, since a collective would then hang.

  It runs in a background thread until `is_over` is set.
  """
  # Errors are ignored, since JAX itself ends the process if the coordinator is lost.
  with contextlib.suppress(jax.errors.JaxRuntimeError):
    while not is_over.wait(1):
      if (failure := _get(_FAILURE)) and not is_over.wait(_GRACE_SECONDS):
        _fail(UserError(failure))


def _fail(error: BaseException) -> NoReturn:
  """Prints the error, passes it on to the other hosts, and ends this process."""
  status, message = explain(error)
  details = ""
  with contextlib.suppress(jax.errors.JaxRuntimeError):
    # If another host failed first and so broke a collective, report that host's error.
    if message is None and (failure := _get(_FAILURE)):
      message = f"Error: {failure}"
  if message is None:
    details = "".join(traceback.format_exception(error))
    message = (
      "Error: this host failed as above, or lost contact with another. Run the "
      "same command again. Training goes on from its last save."
    )
  with contextlib.suppress(OSError):  # The log may be on a full disk.
    print(details + message, file=sys.stderr, flush=True)
  client = _state().client
  with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host may be first.
    reason = message.removeprefix("Error: ")
    client.key_value_set(_FAILURE, f"Host {index()} ended the job: {reason}")
  host = _state().process_id
  with contextlib.suppress(jax.errors.JaxRuntimeError):
    client.key_value_set(f"sgcap/ended/{host}", "ended")
    # Host 0 exits last, or JAX would abort the others before they print their errors.
    deadline = time.monotonic() + _GRACE_SECONDS + 2
    for other in range(1, _state().num_processes) if host == 0 else ():
      _get(f"sgcap/ended/{other}", max(0.01, deadline - time.monotonic()))
  if host == 0:
    time.sleep(1)  # The other hosts report "ended" just before they exit.
  os._exit(status)
