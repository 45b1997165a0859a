"""The programs on a worker: `python3` for pip, `uv`, and `python` for the trainer.

The trainer notes its start in $CLUSTER/starts, and runs until $CLUSTER/end-N names its
status, or "crash" for the death of its machine.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

CLUSTER, WORKER = Path(os.environ["CLUSTER"]), os.environ["WORKER"]


def note(file, value):
  with (CLUSTER / file).open("a") as lines:
    lines.write(json.dumps(value) + "\n")


def read(file):
  with contextlib.suppress(FileNotFoundError):
    return (CLUSTER / file).read_text()
  return ""


def provide(folder, program):
  Path(folder, "bin").mkdir(parents=True, exist_ok=True)
  shutil.copy(CLUSTER / "bin" / program, Path(folder, "bin"))


def python3(*arguments):
  match arguments:
    case ["-m", "pip", "install", "-q", "--upgrade", "--target", folder, "uv"]:
      provide(folder, "uv")
    case _:
      sys.exit(f"python3: {arguments}?")


def uv(*arguments):
  match arguments:
    case ["venv", "-q", "--allow-existing", "--python", _, folder]:
      provide(folder, "python")
    case [
      "pip",
      "install",
      "-q",
      "--python",
      python,
      "--exclude-newer",
      when,
      "-e",
      project,
    ]:
      assert Path(python).exists()
      assert Path(project.removesuffix("[tpu]"), "pyproject.toml").exists()
      if read("broken") == WORKER:
        sys.exit("uv: No solution found.")
      note("installs", WORKER)
      note("package_times", when)
    case _:
      sys.exit(f"uv: {arguments}?")


def crash():
  os.killpg(0, signal.SIGKILL)  # The group is a connection's, or one made inside it.


def python(*arguments):
  arguments = arguments[1:] if arguments[0] == "-u" else arguments
  assert arguments[:2] == ("-m", "sgcap_jax.main")
  is_tpu = "SLURM_JOB_ID" not in os.environ
  assert not is_tpu or Path("configs/coco.py").exists()
  signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
  note("starts", [WORKER, arguments[2:]])
  print(f"Training on {WORKER}.", file=sys.stderr, flush=True)
  end = ""
  while not end:
    time.sleep(0.02)
    if read("over") or not CLUSTER.exists():
      sys.exit(1)
    is_deleted = CLUSTER / "homes" not in Path.cwd().parents
    if is_tpu and (is_deleted or read("state") != "READY"):
      crash()
    end = read(f"end-{WORKER}")
  (CLUSTER / f"end-{WORKER}").unlink()
  if end == "crash" and is_tpu:
    crash()
  print(f"Last words of {WORKER}.", file=sys.stderr)
  if WORKER == "0":
    print("The scores.")
  sys.exit(int(end))


if __name__ == "__main__":
  dict(python3=python3, uv=uv, python=python)[sys.argv[1]](*sys.argv[2:])
