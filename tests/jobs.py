"""Real processes on loopback, with faults at chosen places."""

import functools
import itertools
import json
import multiprocessing
import os
import pkgutil
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEP = "training._logs:Logs.advance"
SAVE = "_runtime.checkpoints:Checkpoints._write"
# For tests of processes rather than of models. Without graphs a run compiles in half
# the time, and tests that keep these settings share their compiled programs.
LIGHT = {
  "graphs.source": "none",
  "decode.method": "greedy",
  "train.self_critical.epochs": 0,
  "train.checkpoint_every": 2,
}
multiprocessing.set_forkserver_preload(["sgcap_jax.experiment", "pytest"])


def fault(place, action, amount=0, call=1):
  """Describes a fault that strikes on the given call of a function of the package.

  `SIG...` signals this process after `amount` seconds, or else as the call ends.
  `sleep` takes `amount` seconds. `fill` lets no file grow past `amount` bytes. `set`
  sets what `place` names to `amount`.
  """
  return [place, action, amount, call]


def free_port():
  with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    return probe.getsockname()[1]


class Process:
  """Runs `sgcap ARGUMENTS` with these faults.

  To save the seconds of its imports, it is forked from a server that has made them. A
  new interpreter runs it if it `is_fresh`, or if `env` has variables other than JAX's,
  which a library may read when it is imported.
  """

  def __init__(self, arguments, devices=1, faults=(), env=(), is_fresh=False):
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices, **dict(env)}
    is_fresh = is_fresh or not all(name.startswith("JAX_") for name in env)
    context = multiprocessing.get_context("spawn" if is_fresh else "forkserver")
    self._folder = tempfile.TemporaryDirectory()
    self._files = [Path(self._folder.name, name) for name in ("out", "err")]
    env = os.environ | {name: str(value) for name, value in env.items()}
    self._process = context.Process(
      target=_main, args=([*map(str, arguments)], faults, env, self._files), daemon=True
    )
    self._process.start()
    self.is_alive, self.kill = self._process.is_alive, self._process.kill

  def finish(self):
    """Sets `status`, `out` and `err`. The limit is only against a hang."""
    self._process.join(900)
    self._process.kill()
    self._process.join()
    self.status = self._process.exitcode
    self.out, self.err = (file.read_text(errors="replace") for file in self._files)
    self._folder.cleanup()
    return self

  def scores(self):
    assert self.status == 0, self.err
    return json.JSONDecoder().raw_decode(self.out, self.out.index("{"))[0]


def run(arguments, **options):
  return Process(arguments, **options).finish()


def start_two(arguments, devices=2, faults=((), ()), extra=((), ()), env=()):
  """Starts two hosts. `faults` and `extra` have a list for each."""
  address = [f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"]
  return [
    Process(
      [*arguments, *extra[i], *address, f"--process_id={i}"], devices, faults[i], env
    )
    for i in range(2)
  ]


def run_two(arguments, **options):
  return [process.finish() for process in start_two(arguments, **options)]


def _inject(place, action, amount, call):
  module, _, name = place.partition(":")
  owner, _, name = name.rpartition(".")
  owner = pkgutil.resolve_name(f"sgcap_jax.{module}:{owner}")
  if action == "set":
    return setattr(owner, name, amount)
  function, calls = getattr(owner, name), itertools.count(1)

  @functools.wraps(function)
  def faulty(*arguments, **keywords):
    if next(calls) != call:
      return function(*arguments, **keywords)
    once = threading.Lock()

    def act():
      if once.acquire(blocking=False):
        os.kill(os.getpid(), signal.Signals[action])

    if action == "sleep":
      time.sleep(amount)
    elif action == "fill":
      resource.setrlimit(resource.RLIMIT_FSIZE, (amount, amount))
    else:
      threading.Timer(amount, act).start()
    result = function(*arguments, **keywords)
    if action.startswith("SIG"):
      act()
    return result

  setattr(owner, name, faulty)


def _main(arguments, faults, env, files):
  """Runs in the new process, with its standard output and error in `files`."""
  for descriptor, file in enumerate(files, 1):
    os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
  os.chdir(ROOT)
  os.environ.clear()
  os.environ.update(env)
  import jax

  from sgcap_jax import main

  # The server's JAX has read the environment already.
  jax.config.update("jax_platforms", env["JAX_PLATFORMS"])
  jax.config.update("jax_num_cpu_devices", int(env["JAX_NUM_CPU_DEVICES"]))
  jax.config.update("jax_compilation_cache_dir", env["JAX_COMPILATION_CACHE_DIR"])
  for spec in faults:
    _inject(*spec)
  sys.exit(main.main(arguments))
