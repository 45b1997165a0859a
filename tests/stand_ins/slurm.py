"""`sbatch`, `srun` and `scontrol` of Slurm 23.02, for one job kept in $CLUSTER.

They take some of the real options, and refuse all else. The cluster has KillOnBadExit
set. `sbatch` runs the script at once, and $EVENT befalls the job once its tasks run.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

CLUSTER = Path(os.environ["CLUSTER"])
JOB, ID = CLUSTER / "job", "7"


def read():
  return json.loads(JOB.read_text())


def update(**changes):
  JOB.write_text(json.dumps(read() | changes))


def matching(pattern):
  def check(text):
    if not re.fullmatch(pattern, text):
      raise ValueError(text)
    return text

  return check


def sbatch(script, *arguments):
  parser = argparse.ArgumentParser("sbatch")
  for name in ("nodes", "ntasks-per-node", "gpus-per-node", "cpus-per-task"):
    parser.add_argument(f"--{name}", type=int)
  parser.add_argument("--job-name")
  parser.add_argument("--time", type=matching(r"(\d+-)?\d+(:\d+){0,2}"))
  parser.add_argument("--signal", type=matching(r"([RB]:)?(TERM|INT|USR[12])(@\d+)?"))
  parser.add_argument("--requeue", action="store_true")
  parser.add_argument("--open-mode", choices=["append", "truncate"])
  text, options = Path(script).read_text(), []
  if not text.startswith("#!"):
    sys.exit("sbatch: error: This is not a batch script.")
  for line in text.splitlines():
    if line.startswith("#SBATCH"):
      options += shlex.split(line.removeprefix("#SBATCH"), comments=True)
    elif line.strip() and not line.startswith("#"):
      break
  job = vars(parser.parse_args(options))
  JOB.write_text(json.dumps(job | dict(state="RUNNING")))
  env = os.environ | dict(SLURM_JOB_ID=ID)
  if job["cpus_per_task"]:
    env["SLURM_CPUS_PER_TASK"] = str(job["cpus_per_task"])
  status = subprocess.call(["bash", script, *arguments], env=env)
  if read()["state"] == "RUNNING":
    update(state="FAILED" if status else "COMPLETED")
  sys.exit(status)


def befall(event, job):
  """Returns the tasks' signal. One that is due to the script comes too late."""
  if event == "time_limit" and job["signal"] and "B:" not in job["signal"]:
    return signal.Signals["SIG" + re.search(r"(\w+)(@|$)", job["signal"])[1]]
  states = dict(
    time_limit="TIMEOUT",
    scancel="CANCELLED",
    preemption_with_grace="RUNNING",
    preemption_that_requeues="PENDING",
    preemption_that_cancels="PREEMPTED",
  )
  update(state=states[event])
  return signal.SIGTERM


def srun(*arguments):
  parser = argparse.ArgumentParser("srun")
  cpus = os.environ.get("SRUN_CPUS_PER_TASK", "1")
  parser.add_argument("--cpus-per-task", "-c", type=int, default=cpus)
  parser.add_argument("--kill-on-bad-exit", type=int, choices=[0, 1], default=1)
  parser.add_argument("--wait", type=int)
  parser.add_argument("program")
  parser.add_argument("arguments", nargs=argparse.REMAINDER)
  args, job = parser.parse_args(arguments), read()
  if not 0 < args.cpus_per_task <= (job["cpus_per_task"] or 1):
    sys.exit("srun: error: More processors requested than permitted")
  update(step_cpus=args.cpus_per_task)
  command, count = (
    [args.program, *args.arguments],
    job["nodes"] * job["ntasks_per_node"],
  )
  tasks = [
    subprocess.Popen(command, env=os.environ | dict(WORKER=str(number)))
    for number in range(count)
  ]
  if event := os.environ.get("EVENT"):
    while len((CLUSTER / "starts").read_text().splitlines()) < count:
      if any(task.poll() is not None for task in tasks):
        sys.exit("srun: error: A task ended before the event.")
      time.sleep(0.02)
    number = befall(event, job)
    for task in tasks:  # One after the other, as the leader may still be saving.
      task.send_signal(number)
      if task.wait() and args.kill_on_bad_exit:
        number = signal.SIGKILL
  codes = [task.wait() for task in tasks]
  sys.exit(128 - min(codes) if min(codes) < 0 else max(codes))


def scontrol(verb, *arguments):
  if verb != "requeue":
    sys.exit(f"invalid keyword: {verb}")
  *options, number = [argument.lower() for argument in arguments] or [""]
  if number != ID or options not in ([], ["incomplete"]):
    sys.exit("Invalid job id specified")
  job = read()
  if options and job["state"] != "RUNNING":
    return
  if not job["requeue"] or job["state"] == "PENDING":
    sys.exit("Requested operation is presently disabled")
  update(state="PENDING")  # Even if it was cancelled.


if __name__ == "__main__":
  dict(sbatch=sbatch, srun=srun, scontrol=scontrol)[sys.argv[1]](*sys.argv[2:])
