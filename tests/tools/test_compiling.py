"""The tools that compile a config's programs for devices that are absent."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import tiny_detr
from compiling import hlo
from jax.sharding import AbstractMesh, AxisType

from sgcap_jax._pipeline import programs
from sgcap_jax._pipeline.config import configs
from sgcap_jax._runtime.parallel import AXIS, Parallel

TOOLS = Path(__file__).parents[2] / "tools"
UPDATES = "cross_entropy", "self_critical", "proposals", "relations"


def test_a_collective_is_found_inside_a_loop_and_outside():
  def step(state, constants, x):
    def once(_, x):
      return jax.lax.cond(state, lambda x: jax.lax.psum(x**2, AXIS), abs, x)

    return jax.lax.all_gather(jax.lax.fori_loop(0, constants, once, x), AXIS)

  parallel = Parallel(devices=jax.devices("cpu"))
  batch = parallel.shard(np.ones((4, 5), np.float32))
  text = parallel.map(step, is_update=False).lower(True, 3, batch).compile().as_text()
  assert sorted(hlo.collectives(text), key=lambda x: x["kind"]) == [
    dict(kind="all-gather", in_loop=False, count=1, bytes=80),
    dict(kind="all-reduce", in_loop=True, count=1, bytes=20),
  ]


def test_launches_count_a_loops_body_for_each_trip():
  def launches(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
      return hlo.launches(jax.jit(function).lower(*args).compile().as_text())

  def fixed(trips):
    def power(x):
      return jax.lax.fori_loop(0, trips, lambda _, x: jnp.sort(x @ x), x)

    return launches(power, np.eye(300, dtype="f"))

  few, more, most = map(fixed, (10, 20, 30))
  assert most["launches"] - more["launches"] == more["launches"] - few["launches"] >= 20
  assert (few["loops"], few["loops_of_unknown_length"]) == (1, 0)
  x = np.eye(300, dtype="f")
  assert launches(jnp.matmul, x, x) == dict(
    launches=1, loops=0, loops_of_unknown_length=0
  )
  found = launches(lambda x: jax.lax.while_loop(jnp.any, lambda x: x @ x, x), x)
  assert found["loops_of_unknown_length"] == 1 and found["launches"] >= 12


@pytest.mark.parametrize("name", ["demo", "coco"])
@pytest.mark.usefixtures("lengthy")
def test_every_program_lowers_for_32_tpus(name, tmp_path, monkeypatch):
  """This needs no libtpu, and finds any operation that a TPU lacks."""
  settings = {"train.batch_size": 64, "parser.train.batch_size": 32}
  settings |= {"data.max_length": 3, "decode.max_length": 3}  # The steps are unrolled.
  settings |= {
    "detector.weights": tiny_detr.write(tmp_path),
    "regions.backbone": "tiny",
    "graphs.source": "parser",
  }
  config = configs.override(configs.from_file(f"configs/{name}.py"), settings)
  mesh = AbstractMesh((32,), (AXIS,), (AxisType.Auto,))
  pod = programs.Shapes(mesh, "tpu")
  monkeypatch.setattr(programs, "Shapes", lambda *_: pod)
  found = programs.programs(
    config, jax.devices()[:1], memory=16e9, words=99, features=8
  )
  own = {"proposals", "regions"} if name == "demo" else {"detector", "regions"}
  assert found.keys() == own | {
    *("cross_entropy", "self_critical", "validation", "decoding"),
    *("relations", "parsing", "graphs"),
  }
  for program, trace in found.items():
    if name == "demo" and program in ("self_critical", "validation", "decoding"):
      continue  # The case of coco.py lowers these.
    text = trace().lower(lowering_platforms=("tpu",)).as_text()
    assert ("all_reduce" in text) == (program in UPDATES)
    if program in UPDATES[:2]:
      assert "num_partitions = 32" in text and "bf16" in text
      assert "stablehlo.while" not in text


def compile_for(tool, *arguments, **env):
  command = [sys.executable, TOOLS / f"compile_for_{tool}.py", "--json", *arguments]
  return json.loads(subprocess.check_output(command, env=os.environ | env))["steps"]


def check_only_updates_communicate(steps):
  for name, step in steps.items():
    assert step["fits"] and step["gib_per_chip"] > 0
    assert bool(step["collectives"]) == (name in UPDATES)
    assert not any(x["in_loop"] for x in step["collectives"])


@pytest.mark.usefixtures("lengthy")
def test_the_demos_programs_compile():
  sizes = ["--words=30", "--images=40", "--features=8"]
  settings = runs.flags({"model.hidden": 8, "parser.model.rounds": 1})
  arguments = "--topology=cpu", "--config=configs/demo.py", *sizes, *settings
  steps = compile_for("tpu", *arguments, JAX_NUM_CPU_DEVICES="2")
  assert set(UPDATES) < steps.keys()
  check_only_updates_communicate(steps)


@pytest.mark.usefixtures("downloads")
@pytest.mark.parametrize("topology", ["v4-32", "v5e-8", "v6e-16"])
def test_the_full_config_compiles_for_tpus(topology):
  if not importlib.util.find_spec("libtpu"):
    pytest.skip("needs the TPU compiler: pip install -e '.[tpu]'")
  steps = compile_for("tpu", f"--topology={topology}", "--config=configs/coco.py")
  check_only_updates_communicate(steps)


def compile_stages_for_h100(*arguments):
  if not (plugin := os.environ.get("SGCAP_TEST_CUDA")):
    pytest.skip("needs the GPU compiler: set SGCAP_TEST_CUDA (see docs/development.md)")
  common = "--config=configs/coco.py", "--gpu=h100", "--memory=16", "--images=2000"
  stages = "--only=cross_entropy,self_critical"
  return compile_for(
    "gpu", *common, stages, *arguments, PYTHONPATH=plugin, XLA_FLAGS=""
  )


@pytest.mark.usefixtures("slow")
@pytest.mark.parametrize(
  ("stage", "most"),
  [("cross_entropy", 1300), pytest.param("self_critical", 2200, marks=runs.exhaustive)],
)
def test_a_stage_compiles_to_few_launches_for_an_h100(tmp_path, stage, most):
  (step,) = compile_stages_for_h100(f"--only={stage}", f"--dump={tmp_path}").values()
  assert step["fits"] and step["loops"] == 0
  assert 500 < step["launches"] <= most
  assert "cublas" in (tmp_path / f"{stage}.hlo").read_text()


@pytest.mark.usefixtures("slow", "downloads")
@runs.exhaustive
def test_the_pretrained_captioners_stages_fit_in_16_gb_of_an_h100():
  steps = compile_stages_for_h100("--config=configs/coco.py:full,pretrained")
  assert len(steps) == 2 and all(step["fits"] for step in steps.values())


@pytest.mark.usefixtures("slow", "downloads")
def test_owl_vit_fits_in_16_gb_of_an_h100():
  (detector,) = compile_stages_for_h100("--only=detector").values()
  assert detector["fits"] and detector["launches"] > 50


@pytest.mark.usefixtures("slow")
@runs.exhaustive
def test_eight_h100s_reduce_each_gradient_once():
  steps = compile_stages_for_h100("--devices=8", "--config.data.max_length=3")
  check_only_updates_communicate(steps)
  for step in steps.values():
    (reduced,) = step["collectives"]
    assert reduced["kind"] == "all-reduce"
    assert reduced["bytes"] == pytest.approx(4 * 79.4e6, rel=0.02)
