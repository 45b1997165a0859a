"""Describes the devices, and gives advice when a GPU is unused or out of memory."""

import collections
import contextlib
import os
import pathlib
from collections.abc import Iterator, Sequence

import jax

from sgcap_jax._errors import UserError

# NVIDIA's driver makes the first file on Linux, and the second under WSL.
_NVIDIA_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")
_CPU_INFO = pathlib.Path("/proc/cpuinfo")


def describe(devices: Sequence[jax.Device]) -> str:
  """Names the devices, as in "8 x NVIDIA H100 80GB HBM3 on 2 hosts"."""
  kinds = collections.Counter(device.device_kind for device in devices)
  hosts = len({device.process_index for device in devices})
  text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
  return text + (f" on {hosts} hosts" if hosts > 1 else "")


def unused_card_advice() -> str | None:
  """Returns installation advice if JAX cannot use this machine's NVIDIA GPU."""
  is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
  if os.environ.get("JAX_PLATFORMS") or is_hidden or jax.default_backend() != "cpu":
    return None
  if not any(map(os.path.exists, _NVIDIA_FILES)):
    return None
  return (
    "This machine has an NVIDIA card, but JAX runs on the CPU. Install JAX for CUDA: "
    "pip install 'jax[cuda13]'. Take 'jax[cuda12]' instead for a driver older than "
    "580, or for a card of compute capability below 7.5, such as a V100, a P100 or a "
    "GTX 1080. `nvidia-smi --query-gpu=driver_version,compute_cap --format=csv` shows "
    "both."
  )


def multiplies_bfloat16(platform: str | None = None) -> bool:
  """Tells whether matmuls are faster in bfloat16 on `platform`, by default JAX's own.

  They are on an accelerator, and on an x86 CPU that has instructions for them.
  """
  if (platform or jax.default_backend()) != "cpu":
    return True
  return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()


def memory_limit(device: jax.Device) -> int | None:
  """Returns how many bytes JAX may use on an accelerator, or None for a CPU."""
  return (device.memory_stats() or {}).get("bytes_limit")


def has_room(device: jax.Device, size: int) -> bool:
  """Tells whether `size` more bytes would fit twice beside the peak so far."""
  limit, peak = (
    memory_limit(device),
    (device.memory_stats() or {}).get("peak_bytes_in_use"),
  )
  return limit is None or (peak is not None and peak + 2 * size <= limit)


@contextlib.contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
  """Turns a device's out-of-memory error into a `UserError` that ends with `advice`."""
  try:
    yield
  except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either.
    if isinstance(error, UserError) or "RESOURCE_EXHAUSTED" not in str(error):
      raise
    reason = str(error).partition("RESOURCE_EXHAUSTED")[2].strip(": \n").split("\n")[0]
    raise UserError(f"A device ran out of memory ({reason}). {advice}") from error


def cpu_for(purpose: str) -> jax.Device:
  """Returns this host's CPU device. If JAX has none, the error names `purpose`."""
  try:
    return jax.local_devices(backend="cpu")[0]
  except RuntimeError as error:
    raise UserError(
      f"{purpose} needs the CPU too. Add cpu to JAX_PLATFORMS."
    ) from error
