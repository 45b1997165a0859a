"""Times the package's compiled steps beside a peer, or whole commands.

  python tools/benchmark.py [--peer=DIR] [--only=xe_10,beam] [--json]
  python tools/benchmark.py --commands=COCO [--beside=CHECKOUT] [--only=demo,caption]

The steps need no data. `docs/performance.md` describes each workload.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # No need to install.

from benchmarks import commands
from benchmarks import sizes as problem
from benchmarks.peer import Peer

# A number is the images of a batch or of a store, or the side of a picture.
DEFAULT = (
  "xe_10,xe_50,scst_10,beam,reward,input,combined,no_graph,parser,grid_224,detr_320"
)
_NAME = re.compile(
  r"(xe|scst|coco_xe|coco_scst|coco_beam|grid|vit|owl|detr|input|resident"
  r"|vlm_tower|vlm_xe|vlm_greedy|vlm_beam"
  r"|transformer_xe|transformer_scst|transformer_beam)_[1-9]\d*"
  r"|beam|reward|input|resident|combined|no_graph|cascade|hierarchical|parser"
)
_ALWAYS_FLOAT32 = ("parser", "grid", "vit", "owl", "detr")
_COLUMNS = (
  *("ms", "per_s", "peer_ms", "ratio", "gflop", "matmul_share", "compile_s", "peak_mb"),
)
_CHECKS = (
  "words",
  "peer_words",
  "loss_difference",
  "same_captions",
  "reward_difference",
)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  add = parser.add_argument
  add("--peer", type=Path, help="a checkout of ruotianluo/ImageCaptioning.pytorch")
  add("--transformers", action="store_true", help="as the peer of vit_N, owl_N, vlm_*")
  add("--commands", type=Path, metavar="COCO", help="time commands, on these data")
  add("--beside", type=Path, help="with --commands, another checkout to time in turn")
  add("--graphs", default="captions", help="with --commands, their graphs.source")
  steps, waits = DEFAULT.replace(",", ", "), ", ".join(commands.WAITS)
  add("--only", help=f"by default {steps}; or with --commands, {waits}")
  add("--rounds", type=int, default=3, help="of which the median is taken")
  add("--dtype", choices=("float32", "bfloat16"), default="float32")
  add(
    "--skip-padding",
    action=argparse.BooleanOptionalAction,
    help="as train.skip_padding: by default on a CPU only",
  )
  add(
    "--unroll",
    action=argparse.BooleanOptionalAction,
    help="as train.unroll: by default on an accelerator only",
  )
  add("--tiny", action="store_true", help="tiny sizes, to check that it runs")
  add("--json", action="store_true", help="print one JSON object, not a table")
  arguments = parser.parse_args(argv)
  default = ",".join(commands.WAITS) if arguments.commands else DEFAULT
  is_known = commands.WAITS.get if arguments.commands else _NAME.fullmatch
  arguments.only = [name.strip() for name in (arguments.only or default).split(",")]
  if unknown := [name for name in arguments.only if not is_known(name)]:
    parser.error(f"there is no workload {unknown[0]!r}; try some of {default}")
  if arguments.beside and not (
    arguments.commands and (arguments.beside / "sgcap_jax").is_dir()
  ):
    parser.error("--beside needs --commands, and a folder that holds sgcap_jax")
  if arguments.rounds < 1:
    parser.error("--rounds must be at least 1")
  return arguments


def run(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
  # The peer's process imports this file too, and must not load JAX.
  import sgcap_jax

  sgcap_jax.tune_process()
  import jax
  import jax.numpy as jnp
  from benchmarks import catalogue, timing

  sizes, device = problem.TINY if arguments.tiny else problem.Sizes(), jax.devices()[0]
  on_cpu, skip_padding = device.platform == "cpu", arguments.skip_padding
  options = {
    "dtype": jnp.dtype(arguments.dtype),
    "skip_padding": on_cpu if skip_padding is None else skip_padding,
    "unroll": not on_cpu if arguments.unroll is None else arguments.unroll,
  }
  peers: list[Peer] = []

  def start_peer(model: str) -> Peer | None:
    if not arguments.peer:
      return None
    place = "cpu" if on_cpu else "cuda"
    peers.append(Peer(arguments.peer, sizes, place, arguments.dtype, model))
    return peers[-1]

  workloads = catalogue.Catalogue(
    sizes, options, start_peer, folder, arguments.transformers
  )
  names = dict.fromkeys(["matmul", *arguments.only])
  found = timing.measure({name: workloads[name] for name in names}, arguments.rounds)

  matmul = found.pop("matmul")
  rate = 1000 * matmul["gflop"] / matmul["ms"]
  for name, report in found.items():
    is_other_type = name.startswith(_ALWAYS_FLOAT32) and arguments.dtype != "float32"
    if "gflop" in report and not is_other_type:
      report["matmul_share"] = 1000 * report["gflop"] / report["ms"] / rate
    if "peer_ms" in report:
      report["ratio"] = report["peer_ms"] / report["ms"]
  return {
    "ratios": {name: r["ratio"] for name, r in found.items() if "ratio" in r},
    "workloads": found,
    "matmul_gflop_per_s": rate,
    "device": device.device_kind,
    "jax": jax.__version__,
    "dtype": arguments.dtype,
    "skip_padding": options["skip_padding"],
    "unroll": options["unroll"],
    "rounds": arguments.rounds,
    "peer": peers[0]("describe")[1] if peers else None,
  }


def run_commands(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
  checkouts = [Path(__file__).resolve().parents[1], *filter(None, [arguments.beside])]
  data = commands.Data(arguments.commands, folder, arguments.tiny)
  return commands.measure(
    checkouts, arguments.only, data, arguments.graphs, arguments.rounds
  )


def table(result: dict[str, Any]) -> str:
  def cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 2}f}"

  rows = [["", *_COLUMNS]] + [
    [name, *(cell(report.get(column)) for column in _COLUMNS)]
    for name, report in result["workloads"].items()
  ]
  lines = [f"{name:<20}" + "".join(f"{c:>13}" for c in cells) for name, *cells in rows]
  for name, report in result["workloads"].items():
    if checks := [f"{key} {report[key]:.3g}" for key in _CHECKS if key in report]:
      lines.append(f"{name}: {', '.join(checks)}")
  rate = cell(result["matmul_gflop_per_s"])
  return "\n".join([*lines, f"{result['device']}, {result['dtype']}: {rate} GFLOP/s"])


def main(argv: Sequence[str] | None = None) -> None:
  arguments = parse(argv)
  with tempfile.TemporaryDirectory() as folder:
    result = (run_commands if arguments.commands else run)(arguments, Path(folder))
  as_table = commands.table if arguments.commands else table
  print(json.dumps(result) if arguments.json else as_table(result))


if __name__ == "__main__":
  main()
