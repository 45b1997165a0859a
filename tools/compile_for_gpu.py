"""Compiles a config's programs for NVIDIA GPUs, on a machine that has none.

  python tools/compile_for_gpu.py --config=configs/coco.py --gpu=h100

It needs XLA's CUDA plugin (docs/accelerators.md), but no driver and no data. Override
any setting with --config.KEY=VALUE. It fails if a program does not fit, or has a
collective inside a loop.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # No need to install.

from compiling import command

# XLA's GpuTargetConfigProto.
_GPUS = {
  "h100": """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 minor: 22 }
    runtime_version { major: 12 minor: 9 }
    gpu_device_info {
      cuda_compute_capability { major: 9 minor: 0 }
      core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
      shared_memory_per_core: 233472
      registers_per_block_limit: 65536 registers_per_core_limit: 65536
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      memory_bandwidth: 3352320000000 l2_cache_size: 52428800
      device_memory_size: 85049802752
    }"""
}
_JAX_SHARE = 0.75  # of a card's memory, by default
# Autotuning needs a card, and without it Triton's matmuls may find no tiling.
_OPTIONS: dict[str, str | bool] = {
  "xla_gpu_autotune_level": "0",
  "xla_gpu_enable_triton_gemm": False,
}


def target_of(arguments: argparse.Namespace) -> command.Target:
  import jax
  from jax.experimental import topologies

  from sgcap_jax import UserError

  if min(arguments.devices, arguments.memory) <= 0:
    raise UserError("--devices and --memory must be above 0.")
  if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
    version = jax.__version__
    raise UserError(
      f"The GPU compiler is missing: pip install --no-deps jax-cuda12-plugin=={version}"
      f" jax-cuda12-pjrt=={version} nvidia-cuda-nvcc-cu12"
    )
  jax.devices()  # Registers the plugin.
  cards = topologies.get_topology_desc(
    arguments.gpu,
    "cuda",
    target_config=_GPUS[arguments.gpu],
    topology=f"1x1x{arguments.devices}",
  )
  return command.Target(
    cards.devices, int(_JAX_SHARE * arguments.memory * 1e9), _OPTIONS
  )


def main(argv: Sequence[str] | None = None) -> int:
  os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
  parser = command.flags(__doc__)
  add = parser.add_argument
  add("--gpu", choices=_GPUS, default="h100")
  add("--devices", type=int, default=1, help="how many; by default 1")
  add("--memory", type=float, default=80, metavar="GB", help="of each; JAX takes 3/4")
  return command.run(parser, argv, target_of)


if __name__ == "__main__":
  sys.exit(main())
