"""Writes docs/api.md from the docstrings of the public names.

python tools/write_reference.py
"""

import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (
  *("experiment", "inference", "data", "vision", "models", "decoding", "tasks"),
  *("training", "metrics", "structs", "tokenizers", "defaults", "papers", "main"),
)
_INTRODUCTION = """\
# API reference

These names are public, with their members that start with no underscore. Whatever else
the modules import is not, and neither are the scripts in `tools`. Programs that use
only public names, `sgcap`'s flags and config keys keep working in later releases.

`python tools/write_reference.py` makes this page from the docstrings. A test runs each
example, with `jax`, `jnp`, `np`, `optax` and these modules imported. It has a workdir
`run`, its `photos/`, a `photo.jpg` and a `graphs.jsonl`; a `dataset` with its
`references`, a `batch` of it, and one image's `regions` and `graph`; and a `model` with
its `params`, `decoder` and `encoding`. The [tutorial](python.md) shows how to get them.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.M)


def public_names() -> Iterator[tuple[str, str, Any]]:
  """Each one's module, name and value."""
  for module in ("sgcap_jax", *(f"sgcap_jax.{name}" for name in MODULES)):
    imported = importlib.import_module(module)
    yield from ((module, name, getattr(imported, name)) for name in imported.__all__)


def sections(value: object) -> list[tuple[str, str]]:
  """The titles and texts of its own docstring. Prose has no title."""
  own = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
  prose, *rest = _SECTION.split(inspect.cleandoc(own or "") + "\n")
  found = [("", prose)]
  for title, text in zip(rest[::2], rest[1::2], strict=True):
    indented, *after = re.split(r"^(?=\S)", text, maxsplit=1, flags=re.M)
    found += [(title, textwrap.dedent(indented)), *(("", x) for x in after)]
  return [(title, text.strip()) for title, text in found if text.strip()]


def render() -> str:
  parts, current = [_INTRODUCTION], None
  parts.append(" · ".join(f"[{x}](#sgcap_jax{x})" for x in MODULES) + "\n")
  for module, name, value in public_names():
    if module != current:
      about = importlib.import_module(current := module).__doc__ or ""
      parts += [f"## {module}\n", about.split("\n\n  sgcap")[0].strip() + "\n"]
    parts.append(f"### {module.removeprefix('sgcap_jax.')}.{name}\n")
    if not callable(value):
      parts.append(f"`{value!r}`\n")
      continue
    parts += [f"```text\n{_signature(name, value)}\n```\n", *_markdown(value)]
    for member, own in _members(value):
      title = _signature(member, own) if inspect.isfunction(own) else member
      parts += [f"**`{title}`**\n", *_markdown(own)]
  return "\n".join(parts)


def _members(value: object) -> Iterator[tuple[str, object]]:
  """A class's documented methods and properties, with those of its private bases."""
  public = {id(x) for _, _, x in public_names()} - {id(value)}
  kinds = value.__mro__ if inspect.isclass(value) else ()
  ours = (
    x for x in kinds if x.__module__.startswith("sgcap_jax") and id(x) not in public
  )
  found = {name: x for kind in reversed([*ours]) for name, x in vars(kind).items()}
  for name, member in found.items():
    member = getattr(member, "__func__", member)
    is_code = inspect.isfunction(member)
    if not (is_code or isinstance(member, property | functools.cached_property)):
      continue
    is_ours = not is_code or member.__module__.startswith("sgcap_jax")
    if is_ours and member.__doc__ and (name == "__call__" or not name.startswith("_")):
      yield name, member


def _signature(name: str, value: Any) -> str:
  """Without types, and without what Flax adds to a module."""
  if inspect.isclass(value) and (
    issubclass(value, Exception) or getattr(value, "_is_protocol", False)
  ):
    return name
  shown: list[str] = []
  for parameter in inspect.signature(value).parameters.values():
    if parameter.name in ("self", "cls", "parent") or (
      parameter.name == "name" and hasattr(value, "setup")
    ):
      continue
    is_named = parameter.kind is parameter.KEYWORD_ONLY
    shown += ["*"] * (is_named and not any(x.startswith("*") for x in shown))
    text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    if parameter.default is not parameter.empty:
      default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
      text += f"={default if len(default) < 40 and '<' not in default else '...'}"
    shown.append(text)
  return f"{name}({', '.join(shown)})"


def _markdown(value: object) -> Iterator[str]:
  for title, text in sections(value):
    if title == "Example":
      yield f"```python\n{text}\n```\n"
    elif title in ("Args", "Attributes"):
      yield re.sub(r"^([\w*]+):", r"- `\1`:", text, flags=re.M) + "\n"
    else:
      yield f"{title}: {text}\n" if title else f"{text}\n"


if __name__ == "__main__":
  PAGE.write_text(render(), "utf-8")
