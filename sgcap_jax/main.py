"""The command line. `sgcap --help` lists its commands."""

import contextlib
import io
import os
import re
import signal
import sys
import types
from collections.abc import Sequence

from absl import flags

import sgcap_jax
from sgcap_jax import _usage
from sgcap_jax._errors import UserError, check_choice, explain
from sgcap_jax._runtime import signals
from sgcap_jax._text.escaping import escaped
from sgcap_jax._usage import ADDRESS, COMMANDS, FLAGS

__all__ = ["main"]

_MOST_CAPTIONS = 256
_HELP = {"-h", "-help", "--help", "--helpfull"}


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command line, given without the program's name. Returns the exit status."""
  arguments = list(sys.argv[1:] if argv is None else argv)
  if not arguments:
    print(_usage.overview(), file=sys.stderr)
    return 2
  if isinstance(sys.stdout, io.TextIOWrapper):  # JSON is UTF-8, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
  when_stopped = "Stopped."
  try:
    with signals.stopping_at_once():
      if text := _about(arguments):
        print(text)
      else:
        command, given = _parse(arguments)
        when_stopped = COMMANDS[command].when_stopped
        _run(command, given, arguments)
    sys.stdout.flush()
  except BrokenPipeError:  # The reader has had enough, as `head` does.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 128 + signal.SIGPIPE
  except (UserError, OSError, KeyboardInterrupt) as error:
    status, message = explain(error)
    message = when_stopped if isinstance(error, KeyboardInterrupt) else message
    print(escaped(str(message)), file=sys.stderr)
    return status
  return 0


def _about(arguments: list[str]) -> str | None:
  """The help or the version, if that is what is asked for."""
  if _HELP & set(arguments) or arguments[0] == "help":
    command = next((x for x in arguments if x in COMMANDS), None)
    return _usage.help_of(command) if command else _usage.overview()
  return f"sgcap_jax {sgcap_jax.__version__}" if "--version" in arguments else None


def _parse(arguments: list[str]) -> tuple[str, types.SimpleNamespace]:
  """The command, and its flags with its `paths` and the config's `settings`."""
  # ml_collections parses the settings later, once a config gives them types.
  settings, own = {}, []
  stream = iter(arguments)
  for argument in stream:
    key, has_value, value = argument.removeprefix("--config.").partition("=")
    if not argument.startswith("--config."):
      own.append(argument)
    elif not has_value and (value := next(stream, "--")).startswith("--"):
      raise UserError(f"{argument} needs a value: {argument}=VALUE.")
    else:
      settings[key] = value
  FLAGS.unparse_flags()
  try:
    words = FLAGS(["sgcap", *own])[1:]
  except flags.Error as error:
    raise UserError(str(error)) from error
  command, paths = " ".join(words) or "train", words[1:]
  if words and words[0] in COMMANDS and COMMANDS[words[0]].paths:
    command = words[0]
  see = f"See `sgcap {command} --help`."
  if command in ("caption", "parse") and not paths:
    raise UserError(f"`{command}` needs photographs or folders. {see}")
  if command == "compare" and len(paths) != 2:
    raise UserError(f"`compare` needs two workdirs or two results files. {see}")
  check_choice("The command", command, COMMANDS)
  usage = COMMANDS[command]
  needed, optional = set(usage.needs), set(usage.takes)
  given = {name for name in FLAGS if FLAGS[name].value not in (None, "")}
  what = f"`{command}`"
  if missing := needed - given:
    raise UserError(f"{what} needs --{min(missing)}. {see}")
  if extra := given - needed - optional:
    raise UserError(f"{what} takes no --{min(extra)}. {see}")
  if settings and not usage.takes_settings:
    raise UserError(f"{what} takes no --config.{min(settings)}. {see}")
  if FLAGS.svg and not FLAGS.draw:
    raise UserError("--svg needs --draw=FOLDER.")
  if given & set(ADDRESS):
    _check_address(given)
  if command == "caption" and (FLAGS.count or 1) > _MOST_CAPTIONS:
    raise UserError(f"`caption` takes a --count of at most {_MOST_CAPTIONS}.")
  values = FLAGS.flag_values_dict()
  return command, types.SimpleNamespace(**values, paths=paths, settings=settings)


def _check_address(given: set[str]) -> None:
  if missing := set(ADDRESS) - given:
    raise UserError(f"--{min(given & set(ADDRESS))} needs --{min(missing)} too.")
  port = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", FLAGS.coordinator)
  if not port or not 0 < int(port[1]) < 2**16:
    raise UserError(f"--coordinator is {FLAGS.coordinator!r}, not HOST:PORT.")
  if FLAGS.process_id >= FLAGS.num_processes:
    raise UserError("--process_id counts from 0, and must be below --num_processes.")


def _run(command: str, given: types.SimpleNamespace, arguments: list[str]) -> None:
  sgcap_jax.tune_process()
  from sgcap_jax import _commands
  from sgcap_jax._pipeline.config import trust
  from sgcap_jax._runtime import hosts, terminal

  with contextlib.ExitStack() as stack:
    if given.distributed or given.coordinator:
      address = (getattr(given, name) for name in ADDRESS)
      stack.enter_context(hosts.joined(given.dead_after or hosts.DEAD_AFTER, *address))
    stack.enter_context(terminal.owned(arguments, is_quiet=not hosts.is_leader()))
    stack.enter_context(trust.trusting(",".join(given.trust or ())))
    getattr(_commands, command)(given)


if __name__ == "__main__":
  sys.exit(main())
