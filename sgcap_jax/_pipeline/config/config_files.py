"""Finds and runs a Python config file. This needs no JAX, unless the file does."""

import importlib.resources
import inspect
import pathlib
import runpy

from ml_collections import ConfigDict

from sgcap_jax._errors import UserError


def run(name: str) -> ConfigDict:
  """Returns the result of `get_config` for `FILE.py[:ARGUMENT]`, unchecked."""
  file, has_argument, argument = name.partition(".py:")
  path = _find(pathlib.Path(file + ".py" if has_argument else name).expanduser())
  arguments = [argument] if has_argument else []
  try:
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
      raise UserError(f"{path} defines no get_config().")
    if arguments and not inspect.signature(get_config).parameters:
      raise UserError(f"{path} takes no argument: leave out ':{argument}'.")
    config = get_config(*arguments)
  except UserError:
    raise
  except Exception as error:  # A config is the user's code, and may raise anything.
    raise UserError(f"{path} failed with {type(error).__name__}: {error}") from error
  if not isinstance(config, ConfigDict):
    raise UserError(f"get_config() in {path} should return a ConfigDict.")
  return config


def is_stored(name: str) -> bool:
  """Tells whether a --config names a run's JSON file, and not a Python file."""
  return name.lower().endswith(".json") and ".py:" not in name


def _find(path: pathlib.Path) -> pathlib.Path:
  """Returns the config file at this path, or else the shipped config of that name."""
  if path.is_file():
    return path
  shipped = pathlib.Path(__file__).parents[3] / "configs"
  if not (shipped.parent / "pyproject.toml").exists() or not shipped.is_dir():
    shipped = pathlib.Path(str(importlib.resources.files("sgcap_jax") / "_configs"))
  names = sorted(file.name for file in shipped.glob("*.py"))
  if str(path.parent) in (".", "configs") and f"{path.stem}.py" in names:
    return shipped / f"{path.stem}.py"
  raise UserError(f"There is no config {path}. Shipped ones: {', '.join(names)}.")
