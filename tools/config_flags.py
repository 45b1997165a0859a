"""The `--config.KEY=VALUE` flags that a tool takes beside its own."""

import argparse
import re
from collections.abc import Mapping, Sequence


def parse(
  parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> tuple[argparse.Namespace, dict[str, str]]:
  """Returns the tool's own arguments, and each value by its config key."""
  arguments, flags = parser.parse_known_args(argv)
  if odd := [x for x in flags if not re.match(r"--config\.[\w.]+=", x)]:
    parser.error(f"{odd[0]} is not --config.KEY=VALUE.")
  return arguments, dict(x.removeprefix("--config.").split("=", 1) for x in flags)


def of(settings: Mapping[str, object]) -> list[str]:
  """Writes settings as flags."""
  return [f"--config.{key}={value}" for key, value in settings.items()]
