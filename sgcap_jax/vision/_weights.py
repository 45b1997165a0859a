"""Finds and reads published weights: on disk, in `gs://`, or on Hugging Face."""

import collections
import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TypeAlias

import flax.linen as nn
import jax
import numpy as np
import safetensors
import safetensors.numpy
from etils.epath import Path
from flax import traverse_util

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage

_log = logging.getLogger(__name__)
WEIGHTS = "model.safetensors"
StateDict: TypeAlias = Mapping[str, np.ndarray]  # tensors by their PyTorch names


def find(name: str, key: str, file: str = WEIGHTS) -> Path:
  """Finds a file of the model `name`: a Hugging Face name, a folder or a weights file.

  A hub name may end in `@REVISION`. Once its weights are cached, every file comes from
  their commit, and the hub is asked only for files that the cache lacks. Errors name
  the setting `key`.
  """
  place = Path(name).expanduser()
  if place.is_file():
    return Path(storage.local(place if file == WEIGHTS else place.with_name(file)))
  if (place / file).is_file():
    return Path(storage.local(place / file))
  if place.is_absolute() or place.is_dir():
    raise UserError(f"{key} is {name}, but there is no {place / file}.")
  repository, _, revision = pinned(name).partition("@")
  subject = f"{key} is {name!r}, which is neither a folder with {file} nor"
  return download(repository, file, subject, revision or None)


def versions(*files: Path) -> tuple[int, ...]:
  """Returns numbers that change when the files do, for the key of a cache in memory."""
  stats = map(os.stat, files)
  return tuple(x for stat in stats for x in (stat.st_size, stat.st_mtime_ns))


def pinned(name: str) -> str:
  """Appends `@COMMIT` to a hub name whose weights are cached. Other names are kept."""
  if Path(name).is_absolute() or Path(name).exists():
    return name
  repository, _, revision = name.partition("@")
  with contextlib.suppress(ValueError):  # `download` reports an invalid name.
    file = _hub().try_to_load_from_cache(repository, WEIGHTS, revision=revision or None)
    if isinstance(file, str):
      return f"{repository}@{Path(file).parent.name}"
  return name


def download(name: str, file: str, subject: str, revision: str | None = None) -> Path:
  """Fetches a file from Hugging Face or its cache.

  On failure, the message is `subject`, and then "available on Hugging Face" and why.
  """
  try:
    if file == WEIGHTS:
      _announce(name, revision)
    return Path(_hub().hf_hub_download(name, file, revision=revision))
  except Exception as error:  # The hub's client raises many kinds.
    why = str(error).partition("\n")[0] or type(error).__name__
    raise UserError(f"{subject} available on Hugging Face: {why}") from error


def _announce(name: str, revision: str | None) -> None:
  """Says how large a model's weights are, if they are about to be downloaded."""
  hub = _hub()
  if not hub.try_to_load_from_cache(name, WEIGHTS, revision=revision):
    size = hub.get_hf_file_metadata(
      hub.hf_hub_url(name, WEIGHTS, revision=revision)
    ).size
    _log.warning(
      "Downloading %s from Hugging Face, once: %.1f MB, into %s.",
      *(name, (size or 0) / 1e6, hub.constants.HF_HUB_CACHE),
    )


def _hub() -> ModuleType:
  """Imports Hugging Face's client with telemetry off, which must be set beforehand."""
  os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
  import huggingface_hub

  return huggingface_hub


def to_bytes(params: Params) -> bytes:
  """Serialises parameters as safetensors, with `/` between the levels of a name."""
  flat = traverse_util.flatten_dict(params, sep="/")
  return safetensors.numpy.save({k: np.array(x, order="C") for k, x in flat.items()})


def beside(name: str, key: str, file: str) -> Path | None:
  """Finds a file beside a model's weights. Only a model on disk may lack it (None)."""
  place = Path(name).expanduser()
  folder = place.parent if place.is_file() else place
  if folder.is_dir() and not (folder / file).is_file():
    return None
  return find(name, key, file)


class _Tensors(collections.UserDict[str, np.ndarray]):
  """An open file's tensors in float32, each read when it is asked for."""

  def __init__(self, file: safetensors.safe_open) -> None:
    super().__init__(dict.fromkeys(file.keys(), np.empty(0)))
    self._file = file

  def __getitem__(self, name: str) -> np.ndarray:
    if name not in self:
      raise KeyError(name)
    return self._file.get_tensor(name).astype(np.float32, copy=False)


@contextlib.contextmanager
def reading(path: Path, key: str, expected: str) -> Iterator[StateDict]:
  """Opens a safetensors file, and yields its tensors in float32.

  If it is unreadable, or the block finds a tensor missing or wrong, a `UserError` says
  that the file of the setting `key` is not what was `expected`.
  """
  try:
    with safetensors.safe_open(path, "numpy") as file:
      yield _Tensors(file)
  except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
    raise UserError(f"{key}: {path} is not {expected} ({error}).") from error


def check_fit(module: nn.Module, params: Params, *shapes: tuple[int, ...]) -> None:
  """Raises unless `params` are exactly the module's, for inputs of these shapes."""
  inputs = (np.zeros(shape, np.float32) for shape in shapes)
  expected = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
  if jax.tree.map(np.shape, expected) != jax.tree.map(np.shape, params):
    raise ValueError("its layers do not have the expected names and shapes")
