"""Runs `sgcap` from a checkout, and records where its main thread spends the time.

  python phases.py CHECKOUT SECONDS.json [ARGUMENTS...]

It samples the stack, so it needs no help from the checkout's own code.
"""

import json
import runpy
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

PHASES = ("imports", "loading", "tracing", "compiling", "arithmetic")
_INTERVAL = 0.02  # seconds
_TRACERS = ("trace_to_jaxpr", "lower_jaxpr_to_module", "eval_shape")
# In these files of the package, the main thread waits for the device.
_WAITING = ("parallel.py", "_per_image.py", "_trainer.py", "_logs.py")


def phase_of(frame: FrameType) -> str:
  """Names a stack's phase. `loading` is all other work on the host, Java included."""
  codes = [x.f_code for x, _ in traceback.walk_stack(frame)]
  if any(x.co_name == "_find_and_load" for x in codes):
    return "imports"
  if any(x.co_name == "compile_or_get_cached" for x in codes):
    return "compiling"
  if any(x.co_name.startswith(_TRACERS) for x in codes):
    return "tracing"
  inner = next((n for n, x in enumerate(codes) if "/sgcap_jax/" in x.co_filename), 0)
  if not codes[inner].co_filename.endswith(_WAITING):
    return "loading"
  awaits_compiler = codes[inner].co_name == "__call__" and any(
    "/concurrent/futures/" in x.co_filename for x in codes[:inner]
  )
  return "compiling" if awaits_compiler else "arithmetic"


def sample(file: Path, seconds: dict[str, float]) -> None:
  """Adds the main thread's time to `seconds`, and saves them when that thread ends."""
  main, last = threading.main_thread(), time.perf_counter()
  while main.is_alive():
    time.sleep(_INTERVAL)
    frame = sys._current_frames().get(main.ident or 0)  # noqa: SLF001
    now = time.perf_counter()
    seconds[phase_of(frame) if frame else "loading"] += now - last
    last = now
  file.write_text(json.dumps(seconds))


if __name__ == "__main__":
  sys.path[0], file = sys.argv[1], Path(sys.argv[2])
  del sys.argv[1:3]
  threading.Thread(target=sample, args=(file, dict.fromkeys(PHASES, 0.0))).start()
  runpy.run_module("sgcap_jax.main", run_name="__main__", alter_sys=True)
