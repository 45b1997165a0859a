"""Compiles a config's steps for a TPU slice, on a machine that has none.

  python tools/compile_for_tpu.py --config=configs/coco.py --topology=v4-32

It needs `pip install -e '.[tpu]'`, but no data, and it asks no metadata server.
Override any setting with --config.KEY=VALUE. It fails if a step does not fit, or has a
collective inside a loop.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # No need to install.

_CUBES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4"}
_CUBES |= {128: "4x4x8", 256: "4x8x8"}
_SQUARES = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8"}
_SQUARES |= {128: "8x16", 256: "16x16"}
# The cores that a name counts for each chip, and the layouts by the number of chips.
_KINDS = {"v4": (2, _CUBES), "v5p": (2, _CUBES), "v5e": (1, _SQUARES)}
_KINDS |= {"v6e": (1, _SQUARES)}
_SLICES = {
  f"{kind}-{cores * chips}": f"{kind}:{layout}"
  for kind, (cores, layouts) in _KINDS.items()
  for chips, layout in layouts.items()
}
_OFFLINE = {
  "JAX_PLATFORMS": "cpu",
  "TPU_SKIP_MDS_QUERY": "1",
  "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
  "TPU_WORKER_HOSTNAMES": "localhost",
}


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
  parser = argparse.ArgumentParser(
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  add = parser.add_argument
  add("--config", required=True, help="a captioner's or a parser's")
  add(
    "--topology",
    required=True,
    choices=[*_SLICES, "cpu"],
    metavar="NAME",
    help="such as v4-32, v5e-8, v5p-64 or v6e-16; or cpu, for this machine's devices",
  )
  add("--words", type=int, default=9488, help="in the vocabulary; by default COCO's")
  add("--images", type=int, default=113_287, help="to train on; by default COCO's")
  add("--features", type=int, default=2048, help="the width of a region")
  add("--json", action="store_true", help="print one JSON object, not a table")
  arguments, overrides = parser.parse_known_args(argv)
  if unknown := [x for x in overrides if not re.match(r"--config\.[^=]+=", x)]:
    parser.error(f"{unknown[0]} is neither a flag nor --config.KEY=VALUE")
  if min(arguments.words, arguments.images, arguments.features) < 8:
    parser.error("--words, --images and --features must be at least 8")
  return arguments, overrides


def devices_of(name: str) -> list[Any]:
  import jax
  from jax.experimental import topologies

  if name == "cpu":
    return jax.devices("cpu")
  os.environ["TPU_ACCELERATOR_TYPE"] = name.replace("v5e", "v5litepod")
  joined = {"chip_config_name": "megacore"} if name.startswith(("v4", "v5p")) else {}
  return topologies.get_topology_desc(_SLICES[name], "tpu", **joined).devices


def report(lowered: Any) -> dict[str, Any]:
  import jax
  from benchmarks import collectives

  try:
    compiled = lowered.compile()
  except jax.errors.JaxRuntimeError as error:
    if "RESOURCE_EXHAUSTED" not in str(error):
      raise
    return {"fits": False, "error": str(error).splitlines()[0], "collectives": []}
  used = compiled.memory_analysis()
  total = used.argument_size_in_bytes + used.output_size_in_bytes
  total += used.temp_size_in_bytes + used.generated_code_size_in_bytes
  return {
    "fits": True,
    "gib_per_chip": (total - used.alias_size_in_bytes) / 2**30,
    "collectives": collectives.of_program(compiled.as_text()),
  }


def line(name: str, step: dict[str, Any]) -> str:
  if not step["fits"]:
    return f"{name:<22}does not fit: {step['error']}"
  listed = (
    f"{x['count']} {x['kind']} of {x['bytes'] / 1e6:,.1f} MB"
    + " INSIDE A LOOP" * x["in_loop"]
    for x in step["collectives"]
  )
  said = ", ".join(listed) or "no collectives"
  return f"{name:<22}{step['gib_per_chip']:6.2f} GiB a chip   {said}"


def main(argv: Sequence[str] | None = None) -> int:
  arguments, overrides = parse(argv)
  os.environ.update(_OFFLINE)  # Before JAX loads libtpu.
  import importlib.util

  from benchmarks import programs

  from sgcap_jax import UserError
  from sgcap_jax._pipeline import configs

  steps = {}
  try:
    config = configs.override(configs.from_file(arguments.config), overrides)
    if arguments.topology != "cpu" and not importlib.util.find_spec("libtpu"):
      raise UserError("The TPU compiler is missing: pip install -e '.[tpu]'.")
    devices = devices_of(arguments.topology)
    sizes = arguments.words, arguments.images, arguments.features
    for name, lowered in programs.of_config(config, devices, *sizes):
      steps[name] = report(lowered)
      if not arguments.json:
        print(line(name, steps[name]), flush=True)
  except UserError as error:
    print(f"Error: {error}", file=sys.stderr)
    return 1
  if arguments.json:
    print(json.dumps({"chips": len(devices), "steps": steps}))
  return int(
    not all(step["fits"] for step in steps.values())
    or any(x["in_loop"] for step in steps.values() for x in step["collectives"])
  )


if __name__ == "__main__":
  sys.exit(main())
