"""The scripts for clusters, against the stand-ins in tests/stand_ins."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sgcap_jax import main

TOOLS = Path(__file__).parents[2] / "tools"
TPU = ["--name=pod", "--zone=z", "--type=v4-32", "--version=r"]
JOB = [
  "--config=configs/coco.py",
  "--workdir=gs://b/it's  $(a) `run` & \\n\n",
  "--config.data.dir",
  "gs://b/é *",
]
STAND_INS = {"gcloud": "gcloud.py"}
STAND_INS |= {name: f"slurm.py {name}" for name in ("sbatch", "srun", "scontrol")}
STAND_INS |= {name: f"worker.py {name}" for name in ("python3", "uv", "python")}
# The scripts find no other programs: no real gcloud, and nothing like pkill.
REAL = shlex.split(
  "awk bash cat cksum cp cut date dirname flock grep gzip ln mkdir mktemp mv readlink "
  "rm sed setsid sort ssh-add ssh-agent ssh-keygen tail tar touch true"
)
PATIENCE = 120  # seconds, after which a test has hung

pytestmark = pytest.mark.skipif(
  not all(map(shutil.which, REAL)), reason="needs Linux's tools and OpenSSH's client"
)


class Cluster:
  def __init__(self, folder):
    self.folder, self.started = folder, []
    self.key = folder / ".ssh" / "google_compute_engine"
    programs = folder / "bin"
    self.env = dict(HOME=folder, CLUSTER=folder, PATH=str(programs))
    programs.mkdir()
    for name in REAL:
      (programs / name).symlink_to(shutil.which(name))
    (programs / "sleep").symlink_to(shutil.which("true"))
    python, here = shlex.quote(sys.executable), Path(__file__).parents[1] / "stand_ins"
    for name, call in STAND_INS.items():
      line = f'exec {python} -IS {shlex.quote(str(here))}/{call} "$@"'
      (programs / name).write_text(f"#!/bin/sh\n{line}\n")
      (programs / name).chmod(0o755)
    self.key.parent.mkdir()
    self.make_key(self.key)
    self.set(calls="", starts="", installs="")

  def make_key(self, path, passphrase=""):
    path.unlink(missing_ok=True)
    self.run("ssh-keygen", "-t", "ed25519", "-a1", "-N", passphrase, "-f", path)

  def set(self, **files):
    for name, text in files.items():
      (self.folder / "partial").write_text(str(text))
      (self.folder / "partial").replace(self.folder / name.replace("_", "-"))

  def lines(self, name):
    return (self.folder / name).read_text().splitlines()

  def starts(self):
    return sorted(map(json.loads, self.lines("starts")))

  def start(self, *command):
    out, err = (self.folder / f"{x}-{len(self.started)}" for x in ("out", "err"))
    with out.open("w") as stdout, err.open("w") as stderr:
      process = subprocess.Popen(
        command,
        env=self.env,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
      )
    process.out, process.err = out.read_text, err.read_text
    self.started.append(process)
    return process

  def run(self, *command):
    process = self.start(*command)
    process.wait(PATIENCE)
    return process

  def launch(self, *options, job=JOB):
    return self.start("bash", TOOLS / "launch_tpu.sh", *TPU, *options, "--", *job)

  def train(self):
    """A launcher, once it shows that both workers train."""
    return shown(self.launch(), "Training on 0", "Training on 1")

  def end(self, first=0, second=0):
    self.set(end_0=first, end_1=second)

  def close(self):
    self.set(over=1, state="TERMINATED")
    for process in self.started:
      if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


@pytest.fixture
def cluster(tmp_path):
  cluster = Cluster(tmp_path)
  yield cluster
  cluster.close()


def until(condition, process):
  deadline = time.monotonic() + PATIENCE
  while True:
    is_over = process.poll() is not None or time.monotonic() > deadline
    if condition():
      return process
    assert not is_over, process.err()
    time.sleep(0.02)


def shown(process, *texts, times=1):
  return until(lambda: all(process.err().count(x) >= times for x in texts), process)


def ends(process, status, text=""):
  assert process.wait(PATIENCE) == status and text in process.err(), process.err()


def once_each(workers=2):
  return [[str(worker), ["--distributed", *JOB]] for worker in range(workers)]


def test_the_tpu_job_gets_the_very_arguments_and_shows_its_output(cluster):
  cluster.end()
  launcher = cluster.launch()
  ends(launcher, 0, "billed until you delete it")
  assert cluster.starts() == once_each()
  _, flags = main._parse(cluster.starts()[0][1])
  assert flags.distributed and flags.settings == {"data.dir": "gs://b/é *"}
  assert launcher.out() == "The scores.\n"
  shown(launcher, "Last words of 0", "Last words of 1")


def test_the_tpu_dry_run_prints_commands_and_runs_none(cluster):
  shutil.rmtree(cluster.key.parent)
  ends(launcher := cluster.launch("--dry-run"), 0)
  assert not cluster.lines("calls") and not cluster.key.exists()
  words = shlex.split(launcher.out())
  assert [words[i + 1] for i, x in enumerate(words) if x == "tpu-vm"][:2] == [
    "create",
    "scp",
  ]
  (install,) = (word for word in words if "--distributed" in word)
  assert "--spot" in words and shlex.split(install)[-len(JOB) :] == JOB


@pytest.mark.parametrize(
  ("options", "job", "message"),
  [
    ([], JOB[2:], "--workdir must be in gs://"),
    ([], [*JOB, "--workdir", "/tmp/gs://run"], "--workdir must be in gs://"),
    ([], JOB[:2], "--config.data.dir must be in gs://"),
    (["--name=me@pod"], JOB, "--name must be"),
    (["--version="], JOB, "--version is needed"),
    (["--type=tpu7x-8"], JOB, "cannot make a TPU7x"),
  ],
)
def test_mistakes_are_refused_before_any_call(cluster, options, job, message):
  ends(cluster.launch(*options, job=job), 1, message)
  assert not cluster.lines("calls")


def test_a_failed_job_gives_its_status_and_is_not_repeated(cluster):
  cluster.end(1, 3)
  ends(cluster.launch(), 3, "not preempted")
  assert cluster.starts() == once_each() and "delete" not in cluster.lines("calls")


def test_no_worker_trains_if_one_could_not_install(cluster):
  cluster.set(broken=1)
  ends(cluster.launch(), 1, "could not be installed")
  assert not cluster.starts()


@pytest.mark.parametrize("drops", [1, 10])  # At ten, gcloud gives up.
def test_the_trainer_outlives_its_connection(cluster, drops):
  launcher = cluster.train()
  cluster.set(drop_0=drops, drop_1=drops)
  shown(launcher, "Training on 0", "Training on 1", times=2)
  cluster.end()
  ends(launcher, 0, "Last words of 1")
  assert cluster.starts() == once_each() and len(cluster.lines("installs")) == 2


def test_a_job_that_ends_out_of_reach_is_not_started_again(cluster):
  launcher = cluster.train()
  cluster.set(faults="status list")
  cluster.end(0, 5)
  ends(launcher, 5)
  assert cluster.starts() == once_each() and not cluster.lines("faults")


def test_a_second_launcher_attaches(cluster):
  first = cluster.train()
  os.killpg(first.pid, signal.SIGTERM)
  first.wait(PATIENCE)
  ends(cluster.launch(job=[*JOB, "--config.seed=1"]), 1, "with other arguments")
  second = shown(cluster.train(), "Attaching")
  cluster.end(0, 4)
  ends(second, 4)
  assert cluster.starts() == once_each() and len(cluster.lines("installs")) == 2


def test_two_launchers_at_once_start_one_job(cluster):
  cluster.run(
    *shlex.split("gcloud compute tpus tpu-vm create pod --zone=z --version=r")
  )
  launchers = cluster.launch(), cluster.launch()
  for launcher in launchers:
    shown(launcher, "Training on 0", "Training on 1")
  cluster.end()
  for launcher in launchers:
    ends(launcher, 0)
  assert cluster.starts() == once_each()


def test_attaching_starts_the_workers_that_a_launcher_did_not_reach(cluster):
  cluster.set(faults="follow")
  ends(first := cluster.launch("--attempts=1"), 1, "No attempt is left")
  assert "billed" in first.err()
  second = shown(cluster.train(), "Attaching")
  cluster.end()
  ends(second, 0)
  assert cluster.starts() == once_each()


def test_attaching_does_not_restart_a_worker_that_has_finished(cluster):
  first = cluster.train()
  cluster.set(end_1=0)
  shown(first, "Last words of 1")
  second = cluster.train()
  cluster.set(end_0=0)
  ends(second, 0)
  assert cluster.starts() == once_each()


def test_a_new_job_waits_for_the_rest_of_the_last(cluster):
  first = cluster.train()
  cluster.set(end_0=0)
  until(first.out, first)
  second = shown(cluster.launch(), "Waiting for this worker", "Training on 0")
  assert [worker for worker, _ in cluster.starts()] == ["0", "0", "1"]
  cluster.set(end_1=0)
  shown(second, "Training on 1")
  cluster.end()
  ends(second, 0)


def test_stop_ends_the_job_for_good(cluster):
  launcher = cluster.train()
  ends(cluster.run("bash", TOOLS / "launch_tpu.sh", *TPU[:2], "--stop"), 0)
  ends(launcher, 143)
  assert cluster.starts() == once_each()


@pytest.mark.parametrize(
  ("event", "creations"),
  [
    (dict(faults="create", state="PREEMPTED"), 3),  # At first there is no capacity.
    (dict(end_0=1, end_1="crash"), 1),  # A worker reboots.
  ],
)
def test_the_job_starts_again_on_workers_that_were_lost(cluster, event, creations):
  launcher = cluster.train()
  cluster.set(**event)
  until(lambda: len(cluster.starts()) == 4, launcher)
  cluster.end()
  ends(launcher, 0)
  assert cluster.starts() == sorted(2 * once_each())
  assert cluster.lines("calls").count("create") == creations
  (when,) = set(map(json.loads, cluster.lines("package_times")))
  assert f"--packages_before={when}" in launcher.err()


def test_a_later_launch_can_install_an_earlier_ones_packages(cluster):
  ends(cluster.launch("--packages_before=today"), 1, "must be a time in UTC")
  cluster.end()
  ends(cluster.launch("--packages_before=2026-05-04T03:02:01Z"), 0)
  assert cluster.lines("package_times") == ['"2026-05-04T03:02:01Z"'] * 2


def test_a_tpu_is_waited_for_but_not_started(cluster):
  cluster.set(state="CREATING STOPPING STOPPED")
  ends(cluster.launch("--attempts=1"), 1, "pod is STOPPED")
  assert cluster.lines("calls") == ["list"] * 3


def test_the_attempts_run_out(cluster):
  cluster.set(faults="create create create")
  ends(launcher := cluster.launch("--attempts=2"), 1, "No attempt is left")
  assert cluster.lines("calls").count("create") == 2 and "billed" not in launcher.err()


def with_agent(cluster, key):
  """Starts an agent for the launchers, which holds `key`."""
  socket = cluster.folder / "agent"
  until(socket.exists, cluster.start("ssh-agent", "-D", "-a", socket))
  cluster.env["SSH_AUTH_SOCK"] = socket
  ends(cluster.run("ssh-add", key), 0)


@pytest.mark.parametrize("has_key", [True, False])
def test_an_agent_that_lacks_the_key_is_no_obstacle_and_is_left_alone(cluster, has_key):
  cluster.make_key(other := cluster.folder / "other")
  with_agent(cluster, other)
  if not has_key:
    shutil.rmtree(cluster.key.parent)
  cluster.end()
  ends(launcher := cluster.launch(), 0)
  assert "may stall" not in launcher.err()
  assert len(cluster.run("ssh-add", "-l").out().splitlines()) == 1


def test_a_locked_key_is_refused_before_any_call_unless_the_agent_has_it(cluster):
  shutil.copy(cluster.key, unlocked := cluster.folder / "unlocked")
  ends(cluster.run("ssh-keygen", "-p", "-a1", "-N", "secret", "-f", cluster.key), 0)
  ends(cluster.launch(), 1, "run ssh-add on it")
  assert not cluster.lines("calls")
  with_agent(cluster, unlocked)
  cluster.end()
  ends(cluster.launch(), 0)


def submit(cluster):
  process = cluster.run("sbatch", TOOLS / "slurm.sbatch", *JOB)
  return process.returncode, json.loads(*cluster.lines("job"))


def test_the_slurm_dry_run(cluster):
  printed = cluster.run("bash", TOOLS / "slurm.sbatch", "--dry-run", *JOB).out()
  words = cluster.run("bash", "-c", f"printf '%s\\0' {printed}").out().split("\0")[:-1]
  assert words[0] == "srun" and not cluster.starts()
  assert words[words.index("python") + 1 :] == [
    *("-m", "sgcap_jax.main", "--distributed"),
    *JOB,
  ]
  ends(cluster.run("bash", TOOLS / "slurm.sbatch", *JOB), 1, "with sbatch")


@pytest.mark.parametrize(("status", "state"), [(0, "COMPLETED"), (3, "FAILED")])
def test_slurm_tasks_get_their_cores_and_end_the_job(cluster, status, state):
  cluster.set(**{f"end_{task}": status * (task == 5) for task in range(8)})
  code, job = submit(cluster)
  assert (code, job["state"]) == (status, state) and cluster.starts() == once_each(8)
  assert job["step_cpus"] == job["cpus_per_task"] > 1
  assert job["ntasks_per_node"] == job["gpus_per_node"]


@pytest.mark.parametrize(
  ("event", "state"),
  [
    ("time_limit", "PENDING"),
    ("preemption_with_grace", "PENDING"),
    ("preemption_that_requeues", "PENDING"),
    ("preemption_that_cancels", "PREEMPTED"),
    ("scancel", "CANCELLED"),
  ],
)
def test_slurm_requeues_only_a_job_that_nobody_ended(cluster, event, state):
  cluster.env["EVENT"] = event
  code, job = submit(cluster)
  assert (code, job["state"]) == (143, state)
