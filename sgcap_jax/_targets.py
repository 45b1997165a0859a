"""Builds objects from config sections whose `target` is "module:Class"."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from ml_collections import ConfigDict

from sgcap_jax._errors import UserError

Spec = Mapping[str, Any]  # {"target": "module:Class", **arguments}
T = TypeVar("T")


def build(spec: Spec | ConfigDict, key: str = "model", **offered: Any) -> Any:
  """Calls `spec["target"]` with the other entries of `spec` as its arguments.

  Args:
    spec: `{"target": "module:Class", **arguments}`. Nested specs are built first.
    key: the config key of `spec`, for error messages.
    **offered: values inferred from the data, such as `vocab_size`. Each is passed
      only to targets that have a parameter of that name.

  Example:
    model = experiment.build(defaults.captioning().model, vocab_size=100, num_labels=20)
  """
  spec = spec.to_dict() if isinstance(spec, ConfigDict) else spec
  factory = resolve(spec, key, offered)
  arguments = {name: offered[name] for name in offered if name in _parameters(factory)}
  for name, value in spec.items():
    if _is_spec(value):
      arguments[name] = build(value, f"{key}.{name}", **offered)
    elif name != "target":
      arguments[name] = tuple(value) if isinstance(value, list) else value
  try:
    inspect.signature(factory).bind(**arguments)
  except TypeError as error:
    raise UserError(f"{key}: {spec['target']} is {error}.") from error
  return factory(**arguments)


def build_instance(
  spec: Spec, key: str, kind: Callable[..., T], **offered: object
) -> T:
  """Calls the class or function `spec["target"]`. Raises unless it gives a `kind`."""
  built = build(spec, key, **offered)
  if not isinstance(built, cast(type, kind)):
    package = kind.__module__.replace("_text.", "").partition("._")[0]
    raise UserError(
      f"{key}.target should be, or return, a subclass of {package}.{kind.__name__}."
    )
  return cast(T, built)


def resolve(spec: Spec, key: str, offered: Collection[str] = ()) -> Callable[..., Any]:
  """Imports `spec["target"]`, and checks that it accepts the other keys of `spec`.

  Nested specs are checked too. `key` names `spec` in error messages.
  """
  target = spec.get("target")
  try:
    factory = pkgutil.resolve_name(str(target))
  except (ImportError, AttributeError, ValueError) as error:
    raise UserError(
      f"{key}.target is {target!r}, which cannot be imported ({error}). Write it as "
      "'package.module:Class', with the package installed or on PYTHONPATH."
    ) from error
  parameters = _parameters(factory)
  takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
  for name, value in spec.items():
    if name != "target" and name not in parameters and not takes_any:
      known = [name for name in parameters if name not in ("parent", "name", *offered)]
      raise UserError(
        f"{key}.{name} is not an argument of {target}, which takes: "
        f"{', '.join(known)}. To change the target, set all of {key} in a config file."
      )
    if _is_spec(value):
      resolve(value, f"{key}.{name}", offered)
  return factory


def _parameters(factory: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
  return inspect.signature(factory).parameters


def _is_spec(value: object) -> bool:
  return isinstance(value, Mapping) and "target" in value
