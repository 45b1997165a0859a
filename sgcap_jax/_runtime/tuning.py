"""Sets XLA's flags and malloc's options, for speed and to avoid a bug in jaxlib.

XLA's flags are set in the environment, since `pmap` takes no compiler options. Nothing
here replaces a setting that the user has made.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import pathlib
import platform
import sys
from typing import Any

_TRITON = "xla_gpu_enable_triton_gemm"
_YNN = "xla_cpu_experimental_ynn_fusion_type"
# YNNPACK's fused reductions give wrong sums in jaxlib 0.10.2, and can crash in that
# release and in 0.11.0: https://github.com/jax-ml/jax/issues/39103 and /39257.
_FAULTY_JAXLIBS = ("0.10.2", "0.11.0")
_ALL_BUT_REDUCE = (
  "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
)
_MOST_THREADS_PER_CORE = 8  # Training was measured to be no slower with this many.
_SETTLING_STEPS, _MOST_CREEP = 2, 2**29  # steps after a trim; bytes
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # See glibc's malloc.h.


def avoid_wrong_sums() -> None:
  """Turns off XLA's fused CPU reductions in jaxlib versions where they sum wrongly."""
  flags = os.environ.get("XLA_FLAGS", "")
  if _YNN in flags or importlib.metadata.version("jaxlib") not in _FAULTY_JAXLIBS:
    return
  os.environ["XLA_FLAGS"] = f"--{_YNN}=-reduce {flags}".strip()
  bridge = sys.modules.get("jax._src.xla_bridge")
  if bridge and bridge.backends_are_initialized():
    _add_to_each_compilation(_YNN, _ALL_BUT_REDUCE)


def _add_to_each_compilation(option: str, value: str) -> None:
  """Adds an XLA option to every compilation, when it is too late to set XLA_FLAGS.

  This wraps a private function of JAX, so it is called only in known releases.
  """
  from jax._src import compiler

  get_options = compiler.get_compile_options

  @functools.wraps(get_options)
  def with_option(*args: Any, **kwargs: Any) -> Any:
    options = get_options(*args, **kwargs)
    overrides = dict(options.env_option_overrides)
    options.env_option_overrides = list(({option: value} | overrides).items())
    return options

  compiler.get_compile_options = with_option


def fix_cpu_threads() -> None:
  """Sizes XLA's thread pool by the machine's core count, whatever the CPU affinity.

  XLA splits a gradient's sum among its threads, so rounding depends on their number.
  A fixed number keeps training reproducible.
  """
  if hasattr(os, "sched_getaffinity") and "NPROC" not in os.environ:
    allowed = len(os.sched_getaffinity(0))
    threads = min(os.cpu_count() or allowed, _MOST_THREADS_PER_CORE * allowed)
    if threads > allowed:
      os.environ.setdefault("PJRT_NPROC", str(threads))


def prefer_cublas() -> None:
  """Makes a GPU use cuBLAS for matmuls. It must be called before JAX starts.

  With Triton's matmuls, an unrolled step takes many minutes to compile.
  """
  flags = os.environ.get("XLA_FLAGS", "")
  plugins = importlib.metadata.entry_points(group="jax_plugins")
  if _TRITON not in flags and any("cuda" in plugin.name for plugin in plugins):
    os.environ["XLA_FLAGS"] = f"--{_TRITON}=false {flags}".strip()


def keep_freed_memory() -> None:
  """Makes malloc keep freed memory. It must be called before JAX starts its threads.

  Otherwise every training step maps its scratch memory again and page-faults on it.
  Only CPU runs are tuned: a GPU's input threads would contend for the single arena.
  """
  is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
  if platform.libc_ver()[0] == "glibc" and not is_tuned and _is_cpu_run():
    for setting in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
      ctypes.CDLL(None).mallopt(*setting)


class HeapTrimmer:
  """Gives freed memory back to the system, whenever a loop's use of it has crept up.

  Under `keep_freed_memory`, a small allocation can split a step's freed scratch space.
  The next step then takes new space, and with steps of gigabytes that soon adds up.
  """

  def __init__(self) -> None:
    self._steps_since, self._usual = _SETTLING_STEPS, 0

  def after_step(self) -> None:
    if platform.libc_ver()[0] != "glibc":
      return
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    resident = pages * os.sysconf("SC_PAGE_SIZE")
    self._steps_since += 1
    if self._steps_since <= _SETTLING_STEPS:
      self._usual = max(self._usual, resident)
    elif resident > self._usual + _MOST_CREEP:
      ctypes.CDLL(None).malloc_trim(0)
      self._steps_since = self._usual = 0


def _is_cpu_run() -> bool:
  """Tells whether JAX will use the CPU, without asking JAX, which would start it."""
  if platforms := os.environ.get("JAX_PLATFORMS"):
    return platforms.split(",")[0] == "cpu"
  plugins = importlib.metadata.entry_points(group="jax_plugins")
  return not plugins and not importlib.util.find_spec("libtpu")
