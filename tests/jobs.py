"""Real processes on loopback, with faults at chosen places.

As a program: `jobs.py FAULTS ARGUMENT...` runs `sgcap ARGUMENT...` with those faults.
"""

import functools
import itertools
import json
import os
import pkgutil
import resource
import signal
import socket
import subprocess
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
  def __init__(self, arguments, devices=1, faults=(), env=()):
    self._files = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
    settings = {
      "JAX_PLATFORMS": "cpu",
      "JAX_NUM_CPU_DEVICES": devices,
      "PYTHONPATH": ROOT,
      **dict(env),
    }
    self.popen = subprocess.Popen(
      [sys.executable, __file__, json.dumps(faults), *map(str, arguments)],
      cwd=ROOT,
      env=os.environ | {name: str(value) for name, value in settings.items()},
      stdout=self._files[0],
      stderr=self._files[1],
    )

  def finish(self):
    """Sets `status`, `out` and `err`. The limit is only against a hang."""
    try:
      self.popen.wait(900)
    finally:
      self.popen.kill()
      self.status = self.popen.wait()
    self.out, self.err = (file.seek(0) or file.read() for file in self._files)
    for file in self._files:
      file.close()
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


if __name__ == "__main__":
  from sgcap_jax import main

  for spec in json.loads(sys.argv[1]):
    _inject(*spec)
  sys.exit(main.main(sys.argv[2:]))
