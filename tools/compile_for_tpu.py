"""Compiles a config's programs for a TPU slice, on a machine that has none.

  python tools/compile_for_tpu.py --config=configs/coco.py --topology=v4-32

It needs `pip install -e '.[tpu]'`, but no data, and it asks no metadata server.
Override any setting with --config.KEY=VALUE. It fails if a program does not fit, or has
a collective inside a loop.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # No need to install.

from compiling import command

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
_GIGABYTES = {"v4": 32, "v5p": 95, "v5e": 16, "v6e": 32}  # of a chip
_OFFLINE = {
  "JAX_PLATFORMS": "cpu",
  "TPU_SKIP_MDS_QUERY": "1",
  "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
  "TPU_WORKER_HOSTNAMES": "localhost",
}


def target_of(arguments: argparse.Namespace) -> command.Target:
  import jax
  from jax.experimental import topologies

  from sgcap_jax import UserError

  if (name := arguments.topology) == "cpu":
    return command.Target(jax.devices("cpu"), None)
  if not importlib.util.find_spec("libtpu"):
    raise UserError("The TPU compiler is missing: pip install -e '.[tpu]'.")
  os.environ["TPU_ACCELERATOR_TYPE"] = name.replace("v5e", "v5litepod")
  joined = {"chip_config_name": "megacore"} if name.startswith(("v4", "v5p")) else {}
  chips = topologies.get_topology_desc(_SLICES[name], "tpu", **joined)
  return command.Target(chips.devices, _GIGABYTES[name.partition("-")[0]] * 10**9)


def main(argv: Sequence[str] | None = None) -> int:
  os.environ.update(_OFFLINE)  # Before JAX loads libtpu.
  parser = command.flags(__doc__)
  parser.add_argument(
    "--topology",
    required=True,
    choices=[*_SLICES, "cpu"],
    metavar="NAME",
    help="such as v4-32, v5e-8, v5p-64 or v6e-16; or cpu, for this machine's devices",
  )
  return command.run(parser, argv, target_of)


if __name__ == "__main__":
  sys.exit(main())
