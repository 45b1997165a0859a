"""Keeps a saved config, which may be a stranger's, from running arbitrary code.

A config names code by import paths, called targets. Without `--trust`, a saved target
must be a class of the kind that its key expects, and must not be imported from the
run's own folder. A Python config may name anything.
"""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.util
import inspect
import itertools
import logging
import os
import pathlib
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

import flax.linen as nn
import jax
from etils.epath import Path
from flax import traverse_util
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.data._graph_source import GraphSource
from sgcap_jax.vision import Backbone

_warn_once = functools.cache(logging.getLogger(__name__).warning)


@dataclasses.dataclass(frozen=True)
class _Scope:
  modules: tuple[str, ...] = ()
  targets: tuple[str, ...] = ()
  # These are all the run folders opened so far. Code in any of them is untrusted, since
  # one run's config may name code in another run's folder.
  folders: list[Path] = dataclasses.field(default_factory=list)


_scope = contextvars.ContextVar[_Scope]("trust")


@contextlib.contextmanager
def trusting(
  modules: str | Iterable[str], targets: Iterable[str] = ()
) -> Iterator[None]:
  """Lets saved configs run `targets`, and any code in `modules`, within the block."""
  modules = modules.split(",") if isinstance(modules, str) else modules
  outer, named = _scope.get(_Scope()), filter(None, map(str.strip, modules))
  token = _scope.set(
    _Scope((*outer.modules, *named), (*outer.targets, *targets), outer.folders)
  )
  try:
    yield
  finally:
    _scope.reset(token)


def current() -> Callable[[], contextlib.AbstractContextManager[None]]:
  """Returns a context manager factory that restores the current trust settings."""
  scope = _scope.get(_Scope())
  return functools.partial(trusting, scope.modules, scope.targets)


def targets(config: ConfigDict) -> dict[str, str]:
  """Returns the import paths in a config's `*.target` keys, by dotted key."""
  flat: Mapping[str, object] = traverse_util.flatten_dict(config.to_dict(), sep=".")
  return {
    key: str(value) for key, value in flat.items() if key.endswith(".target") and value
  }


def check(config: ConfigDict, file: Path, folder: Path) -> None:
  """Raises if a config, loaded from `file` in `folder`, names untrusted code."""
  if folder not in (folders := _scope.get(_Scope()).folders):
    folders.append(folder)
  for key, target in targets(config).items():
    if not _is_trusted(target) and (why := _objection(key, target, folders)):
      module = (target.split(":") if ":" in target else target.rsplit(".", 1))[0]
      raise UserError(
        f"{file} has {key}={target!r}, which was not run: {why}. If you trust that "
        f"code, add --trust={module}, or in Python, trust=[{module!r}]."
      )


def drop_unsafe_paths(config: ConfigDict, folder: Path) -> None:
  """Clears the paths in a saved config that are unsafe if a stranger wrote them.

  `evaluate.spice_jars` could run untrusted Java code. A `data.dir` in a bucket that
  does not hold the run's `folder` could upload the user's data.
  """
  jars, data_dir = config.evaluate.get("spice_jars"), config.data.dir
  if jars:
    config.evaluate.spice_jars = None
    _warn_once(f"The stored SPICE jars, in {jars}, are run only if a flag names them.")
  if data_dir and _bucket(data_dir) not in (None, _bucket(str(folder))):
    _warn_once(f"The stored data.dir, {data_dir}, is used only if a flag names it.")
    config.data.dir = None


def _bucket(path: str) -> str | None:
  return path.split("/")[2] if storage.is_remote(path) else None


def _is_inside(path: str, folder: Path) -> bool:
  """Tells whether `path` is in `folder`, before or after resolving symlinks."""
  return not any(map(storage.is_remote, (path, folder))) and any(
    pathlib.Path(resolve(path)).is_relative_to(resolve(folder))
    for resolve in (os.path.abspath, os.path.realpath)
  )


def _is_trusted(target: str) -> bool:
  scope = _scope.get(_Scope())
  prefixes = tuple(module + end for module in scope.modules for end in ":.")
  return target in scope.targets or target.startswith(prefixes)


def _objection(key: str, target: str, folders: list[Path]) -> str | None:
  """Returns why the import path `target` is unsafe to run, or None if it is safe.

  Importing runs code too, so a module's location is checked before it is imported.
  """
  parts = target.partition(":")[0].split(".")
  if parts[0] in sys.stdlib_module_names or any(x.startswith("__") for x in parts):
    return "that module holds no part of a model"
  try:
    for name in itertools.accumulate(parts, "{}.{}".format):
      if parts[0] == "sgcap_jax" or not (spec := importlib.util.find_spec(name)):
        break
      places = spec.submodule_search_locations
      locations = places or filter(None, [spec.origin])
      for place, folder in itertools.product(locations, folders):
        if _is_inside(place, folder):
          return f"its module lies in {folder}"
        if _is_inside(str(folder), Path(place)):
          return f"its package holds {folder}, and may have come with it"
      if places is None:
        break
    named = pkgutil.resolve_name(target)
  except (ImportError, AttributeError, ValueError):
    return None  # A missing target runs nothing. Building it gives a clear error.
  kind, is_of_kind = _kind(key)
  if is_of_kind in (_is_reward, _is_backbone) and inspect.ismethod(named):
    named = named.__self__
  return None if inspect.isclass(named) and is_of_kind(named) else f"it is not {kind}"


def _kind(key: str) -> tuple[str, Callable[[type], bool]]:
  """Describes the kind of class that a key may name, and returns a test for it."""
  if key.startswith("data.tokenizer."):
    return "a subclass of Tokenizer", lambda x: issubclass(x, Tokenizer)
  if key == "graphs.maker.target":
    return "a subclass of GraphSource", lambda x: issubclass(x, GraphSource)
  if key == "regions.network.target":
    return "a class method of a subclass of Backbone", _is_backbone
  if key.endswith(".task.target"):
    return "a task's class", lambda x: _has_methods(x, "loss", "predict", "score")
  if ".task." in key:
    return "a reward's class, or one of its class methods", _is_reward
  return "a Flax module", lambda x: issubclass(x, nn.Module)


def _is_backbone(kind: type) -> bool:
  return issubclass(kind, Backbone)


def _is_reward(kind: type) -> bool:
  return jax.tree_util.is_tree_node(kind) and _has_methods(kind, "__call__")


def _has_methods(kind: type, *names: str) -> bool:
  return all(inspect.isfunction(getattr(kind, name, None)) for name in names)
