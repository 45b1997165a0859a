"""`gcloud compute tpus tpu-vm`, for a zone that is the folder $CLUSTER.

It takes some of the real flags, and refuses all else. A TPU has two workers, whose
commands really run, each in a home of its own. Tests steer it with files:

  state    the TPU's state. Each `list` moves on to the next word, if there is one
  faults   calls that fail once each, in order: a verb, or the last word of a command
  drop-N   breaks the connection to worker N, as many times as it says
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLUSTER = Path(os.environ["CLUSTER"])
KEY = Path.home() / ".ssh" / "google_compute_engine"
NAME, WORKERS, TRIES = "pod", 2, 10
FIELDS = {
  "name": lambda name, _: f"projects/p/locations/z/nodes/{name}",
  "name.basename()": lambda name, _: name,
  "state": lambda _, state: state,
}


def words(file):
  return (CLUSTER / file).read_text().split() if (CLUSTER / file).exists() else []


def write(file, values):
  partial = CLUSTER / f"{file}.{os.getpid()}"
  partial.write_text(" ".join(values))
  partial.replace(CLUSTER / file)


def state():
  return "".join(words("state")[:1])


def parse(arguments):
  top = argparse.ArgumentParser("gcloud")
  for word in ("compute", "tpus", "tpu-vm"):
    top.add_argument(word, choices=[word])
  verbs = top.add_subparsers(dest="verb", required=True)

  def verb(name, *positionals):
    parser = verbs.add_parser(name, allow_abbrev=False)
    for positional in positionals:
      parser.add_argument(positional)
    parser.add_argument("--zone", required=True)  # No default is configured.
    parser.add_argument("--quiet", action="store_true")
    return parser.add_argument

  flag = verb("list")
  flag("--filter")
  flag("--format", default="value(name.basename(),state)")
  flag = verb("create", "name")
  flag("--accelerator-type")
  flag("--version", required=True)
  flag("--spot", action="store_true")
  verb("delete", "name")
  flag = verb("ssh", "name")
  flag("--worker", default="0")
  flag("--command", required=True)  # There is no terminal.
  flag("--ssh-flag", action="append")
  flag = verb("scp", "source", "destination")
  flag("--worker", default="0")
  flag("--recurse", action="store_true")
  return top.parse_args(arguments)


def list_(args):
  # Only `name~PATTERN`. Outside quotes, a parenthesis or a space ends the pattern.
  term = re.fullmatch(
    r"""name~(?:"([^"]*)"|'([^']*)'|([^()\s"']+))""", args.filter or "name~."
  )
  if not term:
    sys.exit(f"ERROR: Term operand expected [{args.filter}].")
  fields = re.fullmatch(r"value\((.*)\)", args.format)
  if not fields or not set(fields[1].split(",")) <= FIELDS.keys():
    sys.exit(f"ERROR: Unknown format [{args.format}].")
  tpus = {f"{NAME}-2": "READY", NAME: state(), f"my-{NAME}": "PREEMPTED"}
  for tpu in tpus.items():
    if tpu[1] and re.search(term[term.lastindex], FIELDS["name"](*tpu)):
      print(*(FIELDS[field](*tpu) for field in fields[1].split(",")), sep="\t")
  if later := words("state")[1:]:
    write("state", later)


def create(args):
  if state() or args.name != NAME:
    sys.exit("ERROR: ALREADY_EXISTS")
  for worker in range(WORKERS):
    (CLUSTER / "homes" / str(worker)).mkdir(parents=True)
  write("state", ["READY"])


def delete(args):
  if not state() or args.name != NAME:
    sys.exit("ERROR: NOT_FOUND")
  if not args.quiet:
    sys.exit("ERROR: This prompt could not be answered.")
  (CLUSTER / "homes").rename(CLUSTER / f"deleted-{os.getpid()}")
  write("state", [])


def reach(name, workers):
  if not state() or name != NAME:
    sys.exit("ERROR: NOT_FOUND")
  if state() != "READY":
    sys.exit(f"ERROR: This TPU is {state()}.")
  if workers not in ("all", *map(str, range(WORKERS))):
    sys.exit(f"ERROR: Invalid value for [--worker]: {workers}")
  if not KEY.exists():
    KEY.parent.mkdir(exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-f", KEY], check=True)
  return range(WORKERS) if workers == "all" else [int(workers)]


def scp(args):
  name, colon, path = args.destination.partition(":")
  if not colon:
    sys.exit("ERROR: Source(s) must be remote when destination is local.")
  workers, source = reach(name, args.worker), Path(args.source)
  if len(workers) > 1:
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", KEY]).split()[1]
    held = subprocess.run(["ssh-add", "-l"], capture_output=True)
    if held.returncode:
      print("WARNING: The agent lists no keys. Command may stall.", file=sys.stderr)
    elif fingerprint not in held.stdout:
      sys.exit("ERROR: The SSH key is not in the agent.")
  if source.is_dir() and not args.recurse:
    sys.exit(f"scp: {source}: not a regular file")
  for worker in workers:
    folder = CLUSTER / "homes" / str(worker) / path
    if source.is_dir():
      shutil.copytree(source, folder / source.name, dirs_exist_ok=True)
    else:
      shutil.copy(source, folder)


def connect(worker, command):
  """A connection that breaks takes its whole process group with it."""
  home, drop = CLUSTER / "homes" / str(worker), f"drop-{worker}"
  env = dict(HOME=home, CLUSTER=CLUSTER, PATH=os.environ["PATH"], WORKER=str(worker))
  if not words(drop) and state() == "READY":
    shell = subprocess.Popen(
      ["bash", "-c", command],
      cwd=home,
      env=env,
      stdin=subprocess.DEVNULL,
      start_new_session=True,
    )
    while not words(drop) and state() == "READY":
      with contextlib.suppress(subprocess.TimeoutExpired):
        return 255 if shell.wait(0.02) < 0 else shell.returncode
    os.killpg(shell.pid, signal.SIGKILL)
    shell.wait()
  if left := words(drop):
    write(drop, [str(int(left[0]) - 1)] if left != ["1"] else [])
  return 255


def ssh(args):
  def run(worker):
    for _ in range(TRIES):
      if (status := connect(worker, args.command)) != 255:
        break
    return status

  with ThreadPoolExecutor(WORKERS) as pool:
    statuses = list(pool.map(run, reach(args.name, args.worker)))
  sys.exit(next(filter(None, statuses), 0))


if __name__ == "__main__":
  args = parse(sys.argv[1:])
  with (CLUSTER / "calls").open("a") as calls:
    print(args.verb, file=calls)
  call = args.command.split()[-1] if args.verb == "ssh" else args.verb
  if (faults := words("faults"))[:1] == [call]:
    write("faults", faults[1:])
    sys.exit("ERROR: The service is unavailable.")
  dict(list=list_, create=create, delete=delete, ssh=ssh, scp=scp)[args.verb](args)
