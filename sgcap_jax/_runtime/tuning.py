"""Process-wide settings for right sums and for speed: XLA's flags and malloc's.

The flags go by the environment, as `pmap` takes no compiler options.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import sys

_TRITON = "xla_gpu_enable_triton_gemm"
_YNN = "xla_cpu_experimental_ynn_fusion_type"
# YNNPACK's fused reductions give wrong sums in the first, and can crash in both:
# https://github.com/jax-ml/jax/issues/39103 and /39257.
_FAULTY_JAXLIBS = ("0.10.2", "0.11.0")
_MOST_THREADS_A_CORE = 8  # So many were measured to cost a step nothing.
_ALL_BUT_REDUCE = (
  "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
)


def avoid_wrong_sums() -> None:
  """Keeps reductions from YNNPACK where it is faulty. A user's own setting stands."""
  flags = os.environ.get("XLA_FLAGS", "")
  if _YNN in flags or importlib.metadata.version("jaxlib") not in _FAULTY_JAXLIBS:
    return
  os.environ["XLA_FLAGS"] = f"--{_YNN}=-reduce {flags}".strip()
  bridge = sys.modules.get("jax._src.xla_bridge")
  if bridge and bridge.backends_are_initialized():
    _add_to_each_compilation(_YNN, _ALL_BUT_REDUCE)


def _add_to_each_compilation(option: str, value: str) -> None:
  """XLA reads its flags once, so a JAX that has started needs them as options.

  JAX has no public setting for those. Its private one is used in known releases only.
  """
  from jax._src import compiler

  get_options = compiler.get_compile_options

  @functools.wraps(get_options)
  def with_option(*args: object, **kwargs: object) -> object:
    options = get_options(*args, **kwargs)  # type: ignore[arg-type]
    given = dict(options.env_option_overrides)
    options.env_option_overrides = list(({option: value} | given).items())
    return options

  compiler.get_compile_options = with_option  # type: ignore[assignment]


def fix_cpu_threads() -> None:
  """Sizes XLA's thread pool by the machine's cores, and not by those of this process.

  A weight's gradient is summed in one block for each thread, so its rounding follows
  the pool's size, and training magnifies the difference. A user's own setting stands.
  """
  if hasattr(os, "sched_getaffinity") and "NPROC" not in os.environ:
    allowed = len(os.sched_getaffinity(0))
    threads = min(os.cpu_count() or allowed, _MOST_THREADS_A_CORE * allowed)
    if threads > allowed:
      os.environ.setdefault("PJRT_NPROC", str(threads))


def prefer_cublas() -> None:
  """Call it before JAX starts. A user's own setting of the flag stands.

  With Triton's matmuls, an unrolled step takes many minutes to compile for a GPU.
  """
  flags = os.environ.get("XLA_FLAGS", "")
  plugins = importlib.metadata.entry_points(group="jax_plugins")
  if _TRITON not in flags and any("cuda" in plugin.name for plugin in plugins):
    os.environ["XLA_FLAGS"] = f"--{_TRITON}=false {flags}".strip()


_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
  """Call it before JAX starts its threads. A user's own settings for malloc stand.

  Otherwise glibc maps a step's scratch space afresh, and every page of it faults. An
  accelerator's host is left alone, as its input threads would queue for the one arena.
  """
  is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
  if platform.libc_ver()[0] == "glibc" and not is_tuned and _is_cpu_run():
    for setting in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
      ctypes.CDLL(None).mallopt(*setting)


def _is_cpu_run() -> bool:
  """Asking JAX would start its threads."""
  if platforms := os.environ.get("JAX_PLATFORMS"):
    return platforms.split(",")[0] == "cpu"
  plugins = importlib.metadata.entry_points(group="jax_plugins")
  return not plugins and not importlib.util.find_spec("libtpu")
