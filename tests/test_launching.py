"""The tools for pods. The scripts run against stand-ins for the clusters' commands."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import runs
from benchmarks import collectives

from sgcap_jax import main
from sgcap_jax._training.parallel import AXIS, Parallel

TOOLS = Path(__file__).parents[1] / "tools"
TPU = ["--name=pod", "--zone=z", "--type=v4-32", "--version=r"]
JOB = [
  "--config=configs/coco.py",
  "--workdir=gs://b/it's $(a) `run` & \\n",
  "--config.data.dir",
  "gs://b/é *",
]
# Logs its call, and answers with the next line of `<name>.<verb>`: status and output.
STAND_IN = """#!/bin/bash
name=${0##*/}; verb=; [[ $name == gcloud ]] && verb=.$4
echo "$name$verb" >> "${0%/*}/calls"
answers=$0$verb.answers
[[ -s $answers ]] || exit 0
read -r status output < "$answers"
tail -n +2 "$answers" > "$answers.rest"; mv "$answers.rest" "$answers"
echo "$output"; exit "$status"
"""


@pytest.fixture
def script(tmp_path):
  for name in ("gcloud", "sleep", "srun", "scontrol"):
    (tmp_path / name).write_text(STAND_IN)
    (tmp_path / name).chmod(0o755)
  (tmp_path / "calls").touch()

  def run(name, *arguments, **answers):
    for key, lines in answers.items():
      file = tmp_path / f"{key.replace('_', '.')}.answers"
      file.write_text("".join(f"{line}\n" for line in lines))
    env = os.environ | {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7"}
    command = ["bash", TOOLS / name, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    done.calls = (tmp_path / "calls").read_text().replace("gcloud.", "").split()
    return done

  return run


def as_a_shell_reads(text):
  printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {text}"], text=True)
  return printed.split("\0")[:-1]


def test_the_tpu_dry_run_starts_the_very_command_on_all_workers(script):
  done = script("launch_tpu.sh", *TPU, "--dry-run", "--", *JOB)
  assert (done.returncode, done.calls) == (0, [])
  words = shlex.split(done.stdout)
  verbs = [words[i + 1] for i, word in enumerate(words) if word == "tpu-vm"]
  assert verbs == ["create", "scp", "ssh", "ssh"] and words.count("--worker=all") == 3
  setup, start = (w.partition("=")[2] for w in words if w.startswith("--command="))
  subprocess.run(["bash", "-n", "-c", setup], check=True)
  arguments = as_a_shell_reads(start.partition("sgcap_jax.main")[2])
  assert arguments == ["--distributed", *JOB]
  assert main._parse(arguments) == ("", [], ["--config.data.dir=gs://b/é *"])


@pytest.mark.parametrize(
  ("arguments", "flag"),
  [
    (JOB[2:], "--workdir"),
    ([*JOB, "--workdir", "/tmp/gs://run"], "--workdir"),
    (JOB[:2], "--config.data.dir"),
  ],
)
def test_the_tpu_script_refuses_folders_that_would_vanish(script, arguments, flag):
  done = script("launch_tpu.sh", *TPU, "--", *arguments)
  assert (done.returncode, done.calls) == (1, [])
  assert f"{flag} must be in gs://" in done.stderr


def test_the_tpu_script_starts_again_after_a_preemption(script):
  states = ["0 READY", "0 PREEMPTED", "0 PREEMPTED"]
  done = script(
    "launch_tpu.sh", *TPU, "--", *JOB, gcloud_list=states, gcloud_ssh=[0, 255]
  )
  assert done.returncode == 0
  assert " ".join(done.calls) == (
    "list scp ssh ssh sleep list list delete create scp ssh ssh"
  )


def test_the_tpu_script_does_not_repeat_a_job_that_failed(script):
  states = ["0 READY"] * 2
  done = script(
    "launch_tpu.sh", *TPU, "--", *JOB, gcloud_list=states, gcloud_ssh=[0, 1]
  )
  assert done.returncode == 1 and "not preempted" in done.stderr
  assert done.calls.count("ssh") == 2 and "delete" not in done.calls


def test_the_slurm_dry_run(script):
  done = script("slurm.sbatch", "--dry-run", *JOB)
  launch = ["srun", "python", "-m", "sgcap_jax.main", "--distributed"]
  assert (as_a_shell_reads(done.stdout), done.calls) == ([*launch, *JOB], [])


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (1, False), (143, True)])
def test_slurm_requeues_only_a_job_that_was_told_to_stop(script, status, requeues):
  done = script("slurm.sbatch", *JOB, srun=[status])
  assert (done.returncode, "scontrol" in done.calls) == (status, requeues)


def test_a_collective_is_found_inside_a_loop_and_outside():
  def step(state, constants, x):
    def once(_, x):
      return jax.lax.cond(state, lambda x: jax.lax.psum(x**2, AXIS), abs, x)

    return jax.lax.all_gather(jax.lax.fori_loop(0, constants, once, x), AXIS)

  parallel = Parallel(devices=jax.devices("cpu"))
  batch = parallel.shard(np.ones((4, 5), np.float32))
  text = parallel.map(step, is_update=False).lower(True, 3, batch).compile().as_text()
  assert sorted(collectives.of_program(text), key=lambda x: x["kind"]) == [
    dict(kind="all-gather", in_loop=False, count=1, bytes=80),
    dict(kind="all-reduce", in_loop=True, count=1, bytes=20),
  ]


def compile_for(topology, *arguments):
  command = [sys.executable, TOOLS / "compile_for_tpu.py", f"--topology={topology}"]
  env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
  printed = subprocess.check_output([*command, "--json", *arguments], env=env)
  return json.loads(printed)["steps"]


def check_only_updates_communicate(steps, updates):
  assert list(steps)[:4] == ["cross_entropy", "self_critical", "validation", "decoding"]
  for name, step in steps.items():
    assert step["fits"] and step["gib_per_chip"] > 0
    assert bool(step["collectives"]) == (name in updates)
    assert not any(x["in_loop"] for x in step["collectives"])


@pytest.mark.usefixtures("lengthy")
def test_the_demos_steps_compile():
  sizes = ["--words=30", "--images=40", "--features=8"]
  settings = runs.flags({"model.hidden": 8, "parser.model.rounds": 1})
  steps = compile_for("cpu", "--config=configs/demo.py", *sizes, *settings)
  updates = "cross_entropy", "self_critical", "proposals", "relations"
  assert set(updates) < steps.keys()
  check_only_updates_communicate(steps, updates)


@pytest.mark.parametrize("topology", ["v4-32", "v5e-8", "v6e-16"])
def test_the_full_config_compiles_for_tpus(topology):
  if not importlib.util.find_spec("libtpu"):
    pytest.skip("needs the TPU compiler: pip install -e '.[tpu]'")
  steps = compile_for(topology, "--config=configs/coco.py")
  check_only_updates_communicate(steps, ("cross_entropy", "self_critical", "relations"))
