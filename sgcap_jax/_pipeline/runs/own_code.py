"""Hashes the user's custom code that a config names, to detect edits after training.

A hash covers the named class or function, and the user's functions, classes and
constants that it uses. Comments, docstrings, layout and a class's module do not count.
"""

import ast
import inspect
import pkgutil
import site
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from types import ModuleType

from sgcap_jax.data._store import digests

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages())
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Code under these config keys prepares the input data. Edits to it are detected by the
# prepared data's hashes, so it is skipped here.
_IN_FINGERPRINTS = ("regions.", "graphs.", "parser.")
Hashes = dict[str, str]  # by the key of a target, such as `model.encoder.target`


def hashes(targets: Mapping[str, str]) -> Hashes:
  """Returns a hash of each user-defined class or function in `targets`.

  `targets` maps config keys to import paths. The result is by config key too.
  """
  return {
    key: hash_of(pkgutil.resolve_name(name))
    for key, name in targets.items()
    if not name.startswith("sgcap_jax.") and not key.startswith(_IN_FINGERPRINTS)
  }


def hash_of(target: object) -> str:
  """Hashes a class or a function, with all of the user's code that it uses."""
  root = getattr(target, "__self__", target)  # A class method stands for its class.
  package = str(getattr(root, "__module__", "")).partition(".")[0]
  waiting, seen, parts = [root], set(), set()
  while waiting:
    definition = _unwrapped(waiting.pop())
    if id(definition) in seen:
      continue
    seen.add(id(definition))
    for tree, scope in _sources(definition):
      if definition is root and isinstance(tree.body[0], _DEFINITIONS):
        tree.body[0].name = "_"  # Renaming the class or function keeps its hash.
      parts.add(ast.unparse(tree))
      for name, value in _used(tree, scope, package):
        if inspect.isclass(value) or inspect.isfunction(_unwrapped(value)):
          if _is_users(inspect.getmodule(_unwrapped(value)), package):
            waiting.append(value)
        elif _is_plain(value):
          parts.add(f"{name} = {value!r}")
  return digests.of_value(sorted(parts))


def _unwrapped(value: object) -> object:
  return (
    inspect.unwrap(value) if callable(value) and not inspect.isclass(value) else value
  )


def _sources(definition: object) -> Iterator[tuple[ast.Module, Mapping[str, object]]]:
  """Yields a definition's syntax tree without docstrings, and its module's globals.

  A class defined in a notebook has no source, so its methods are yielded instead.
  """
  try:
    tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))  # type: ignore[arg-type]
  except (OSError, TypeError, SyntaxError):
    members = vars(definition).values() if inspect.isclass(definition) else ()
    for method in filter(inspect.isfunction, map(_unwrapped, members)):
      if method.__module__ == definition.__module__:
        yield from _sources(method)
    return
  for node in ast.walk(tree):
    if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
      node.body = node.body[1:] or [ast.Pass()]
  yield tree, vars(inspect.getmodule(definition) or definition)


def _used(
  tree: ast.Module, scope: Mapping[str, object], package: str
) -> Iterator[tuple[str, object]]:
  """Yields the name and value of each global variable that the code in `tree` uses.

  Attributes of the user's modules, such as `my_module.SIZE`, are included.
  """

  def value_of(node: ast.expr) -> object:
    if isinstance(node, ast.Name):
      return scope.get(node.id)
    module = value_of(node.value) if isinstance(node, ast.Attribute) else None
    if inspect.ismodule(module) and _is_users(module, package):
      return getattr(module, node.attr, None)  # type: ignore[attr-defined]
    return None

  for node in ast.walk(tree):
    if isinstance(node, ast.Name | ast.Attribute) and (x := value_of(node)) is not None:
      yield ast.unparse(node), x


def _is_users(module: ModuleType | None, package: str) -> bool:
  """Tells whether `module` is user code: in `package`, or outside site-packages."""
  if module is None or (top := module.__name__.partition(".")[0]) == "sgcap_jax":
    return False
  file = getattr(module, "__file__", None)
  return top == package or bool(file and not file.startswith(_INSTALLED))


def _is_plain(value: object) -> bool:
  """Tells whether a value is a constant. Lists and dicts may change as code runs."""
  if isinstance(value, tuple):
    return all(map(_is_plain, value))
  return isinstance(value, int | float | str)
