"""Image captioning through scene graphs.

  sgcap --config=FILE [--workdir=DIR]      prepare, train and score; resumes if rerun
  sgcap prepare --config=FILE              only prepare the data
  sgcap evaluate --workdir=DIR [--split=S] decode and score the best checkpoint
  sgcap caption --workdir=DIR PATH...      caption photographs, or folders of them
  sgcap score --results=FILE --references=FILE [--metrics=CIDEr,Bleu]

Override any setting with --config.KEY=VALUE. To begin: --config=configs/demo.py
"""

import gc
import logging
import sys
from collections.abc import Sequence

from absl import flags

from sgcap_jax import _allocator
from sgcap_jax._errors import UserError, check_choice

__all__ = ["main"]

_FLAGS = flags.FlagValues()
for _name, _help in {
  "config": "A config file, or FILE:ARGUMENT, such as configs/coco.py:small.",
  "workdir": "The run's folder; by default runs/<config name>.",
  "split": "The split to evaluate: train, val or, by default, test.",
  "draw": "A folder for pictures of what `caption` finds.",
  "results": "A COCO results file.",
  "references": "Captions in COCO's layout or Karpathy's.",
}.items():
  flags.DEFINE_string(_name, None, _help, flag_values=_FLAGS)
flags.DEFINE_list(
  "metrics", None, "By default Bleu,METEOR,ROUGE_L,CIDEr.", flag_values=_FLAGS
)

# The flags that each command needs, and those that it may take as well.
_COMMANDS = {
  "": ({"config"}, {"workdir"}),
  "prepare": ({"config"}, {"workdir"}),
  "evaluate": ({"workdir"}, {"split"}),
  "caption": ({"workdir"}, {"draw"}),
  "score": ({"results", "references"}, {"metrics"}),
}


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command line, given without the program's name. Returns the exit status."""
  arguments = list(sys.argv[1:] if argv is None else argv)
  if not arguments or {"-h", "-help", "--help", "--helpfull"} & set(arguments):
    lines = (f"  --{name:<12}{_FLAGS[name].help}" for name in _FLAGS)
    print(__doc__, *lines, sep="\n", file=sys.stdout if arguments else sys.stderr)
    return 0 if arguments else 2
  try:
    _dispatch(arguments)
  except (UserError, OSError, flags.Error) as error:
    print(f"Error: {error}", file=sys.stderr)
    return 1
  except KeyboardInterrupt:
    print("\nStopped. The same command goes on from the last save.", file=sys.stderr)
    return 130
  return 0


def _dispatch(arguments: list[str]) -> None:
  # ml_collections parses the overrides later, once a config gives them types.
  overrides, own = [], []
  stream = iter(arguments)
  for argument in stream:
    if not argument.startswith("--config."):
      own.append(argument)
    elif "=" in argument:
      overrides.append(argument)
    elif (value := next(stream, "--")).startswith("--"):
      raise UserError(f"{argument} needs a value: {argument}=VALUE.")
    else:
      overrides.append(f"{argument}={value}")
  _FLAGS.unparse_flags()
  words = _FLAGS(["sgcap", *own])[1:]
  command, paths = " ".join(words), words[1:]
  if words[:1] == ["caption"]:
    command = "caption"
    if not paths:
      raise UserError("`caption` needs photographs or folders. See --help.")
  if command:
    check_choice("The command", command, [name for name in _COMMANDS if name])
  needed, optional = _COMMANDS[command]
  given = {name for name in _FLAGS if _FLAGS[name].value is not None}
  what = f"`{command}`" if command else "Training"
  if missing := needed - given:
    raise UserError(f"{what} needs --{min(missing)}. See --help.")
  if extra := given - needed - optional:
    raise UserError(f"{what} takes no --{min(extra)}. See --help.")
  if overrides and command == "score":
    raise UserError(f"{what} takes no {overrides[0]}. See --help.")

  _allocator.keep_freed_memory()
  gc.set_threshold(50_000)  # Imports and tracing make many objects, and little garbage.
  from sgcap_jax._pipeline import commands

  _log_to_stderr()
  if command == "score":
    commands.score(_FLAGS.results, _FLAGS.references, _FLAGS.metrics)
  elif command == "evaluate":
    commands.evaluate(_FLAGS.workdir, _FLAGS.split or "test", overrides)
  elif command == "caption":
    commands.caption(_FLAGS.workdir, paths, _FLAGS.draw, overrides)
  elif command == "prepare":
    commands.prepare(_FLAGS.config, _FLAGS.workdir, overrides)
  else:
    commands.run(_FLAGS.config, _FLAGS.workdir, overrides)


class _AboveProgressBars(logging.Handler):
  def emit(self, record: logging.LogRecord) -> None:
    import tqdm

    tqdm.tqdm.write(self.format(record), file=sys.stderr)


def _log_to_stderr() -> None:
  log = logging.getLogger("sgcap_jax")
  log.handlers, log.propagate = [_AboveProgressBars()], False
  log.setLevel(logging.INFO)


if __name__ == "__main__":
  sys.exit(main())
