"""Image captioning through scene graphs.

  sgcap train --config=FILE [--workdir=DIR]  prepare, train and score; resumes if rerun
  sgcap prepare --config=FILE                only prepare the data, and sum them up
  sgcap evaluate --workdir=DIR [--split=S]   decode and score a checkpoint
  sgcap caption --workdir=DIR PATH...        caption photographs, or folders of them
  sgcap parse --workdir=DIR PATH...          give only their scene graphs
  sgcap score --results=FILE --references=FILE [--metrics=CIDEr,SPICE]
  sgcap compare A B [--references=FILE]      test whether two runs or results differ
  sgcap report --workdir=DIR --out=F.html    a page of captions, graphs and attention
  sgcap submit --workdir=DIR [--out=F.zip]   captions for COCO's test server
  sgcap check                                test the devices against the CPU

`train` is the default. To begin: sgcap --config=configs/demo.py
On several hosts, add --distributed or --coordinator to the first three or the last two.
Override any setting with --config.KEY=VALUE.
"""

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
from sgcap_jax._errors import UserError, check_choice, explain
from sgcap_jax._runtime import signals
from sgcap_jax._text.escaping import escaped

__all__ = ["main"]

_FLAGS = flags.FlagValues()
for _name, _help in {
  "config": "A config, as FILE.py or FILE.py:ARGUMENT, or a run's own config.json.",
  "workdir": "The run's folder; by default runs/<config name>.",
  "split": "The split to evaluate: train, val or, by default, test.",
  "checkpoint": "STAGE[:best|last|STEP], in place of the run's best.",
  "focus": "What `caption` should write about: 'red car', or 'dog, on, sofa'.",
  "draw": "A folder for pictures of what `caption` or `parse` finds.",
  "export_graphs": "A .jsonl file to which `prepare` writes the graphs.",
  "results": "A COCO results file.",
  "references": "The true captions, in any format that training reads.",
  "per_image": "A .json file to which `score` writes each image's scores.",
  "tokenizer": "For `score` and `compare`, a MODULE:CLASS in place of the default.",
  "vectors": "A word2vec or GloVe file, for WMD.",
  "spice_jars": "The folder of SPICE's extra jars, if they are not in the cache.",
  "out": "The file that `report` or `submit` writes.",
  "coordinator": "HOST:PORT of process 0, to join a job that JAX cannot find.",
}.items():
  flags.DEFINE_string(_name, None, _help, flag_values=_FLAGS)
for _name, _help in {
  "metrics": "By default Bleu,METEOR,ROUGE_L,CIDEr. There are SPICE and WMD too.",
  "ensemble": "Other workdirs, with commas between, that decode along with --workdir.",
}.items():
  flags.DEFINE_list(_name, None, _help, flag_values=_FLAGS)
flags.DEFINE_multi_string(
  "trust", None, "A module in which stored settings may name any target.", _FLAGS
)
flags.DEFINE_integer(
  "count",
  None,
  "Captions for each photograph; or images in a report, 40.",
  1,
  1000,
  _FLAGS,
)
for _name, _least, _help in (
  ("num_processes", 1, "With --coordinator, how many there are."),
  ("process_id", 0, "With --coordinator, this one's number, from 0."),
  ("dead_after", 2, "Seconds until a silent host or job counts as dead; 60."),
):
  flags.DEFINE_integer(_name, None, _help, _least, 86_400, flag_values=_FLAGS)
flags.DEFINE_bool("svg", None, "With --draw, SVG in place of PNG.", _FLAGS)
flags.DEFINE_bool(
  "distributed", None, "Join the other hosts of a TPU pod or Slurm job.", _FLAGS
)

_ADDRESS = ("coordinator", "num_processes", "process_id")
_HOSTS = {"distributed", "dead_after", *_ADDRESS}
_SCORING = {"metrics", "tokenizer", "vectors", "spice_jars"}
_RUN = {"checkpoint", "trust"}
_MOST_CAPTIONS = 256
# The flags that each command needs, and those that it may take as well.
_COMMANDS = {
  "train": ({"config"}, {"workdir", "trust", *_HOSTS}),
  "prepare": ({"config"}, {"workdir", "export_graphs", "trust", *_HOSTS}),
  "evaluate": ({"workdir"}, {"split", "ensemble", *_RUN, *_HOSTS}),
  "caption": ({"workdir"}, {"draw", "svg", "count", "focus", *_RUN}),
  "parse": ({"workdir"}, {"draw", "svg", "trust"}),
  "score": ({"results", "references"}, {"per_image", *_SCORING}),
  "compare": (set[str](), {"references", "split", "trust", *_SCORING}),
  "report": ({"workdir", "out"}, {"split", "count", *_RUN}),
  "submit": ({"workdir"}, {"out", "ensemble", *_RUN, *_HOSTS}),
  "check": (set[str](), _HOSTS),
}


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command line, given without the program's name. Returns the exit status."""
  arguments = list(sys.argv[1:] if argv is None else argv)
  if not arguments or {"-h", "-help", "--help", "--helpfull"} & set(arguments):
    lines = (f"  --{name:<15}{_FLAGS[name].help}" for name in _FLAGS)
    print(__doc__, *lines, sep="\n", file=sys.stdout if arguments else sys.stderr)
    return 0 if arguments else 2
  if isinstance(sys.stdout, io.TextIOWrapper):  # JSON is UTF-8, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
  try:
    with signals.stopping_at_once():
      _run(*_parse(arguments), arguments)
    sys.stdout.flush()
  except BrokenPipeError:  # The reader has had enough, as `head` does.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 128 + signal.SIGPIPE
  except (UserError, OSError, KeyboardInterrupt) as error:
    status, message = explain(error)
    print(escaped(str(message)), file=sys.stderr)
    return status
  return 0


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
  _FLAGS.unparse_flags()
  try:
    words = _FLAGS(["sgcap", *own])[1:]
  except flags.Error as error:
    raise UserError(str(error)) from error
  command, paths = " ".join(words) or "train", words[1:]
  if words[:1] in (["caption"], ["parse"], ["compare"]):
    command = words[0]
  if command in ("caption", "parse") and not paths:
    raise UserError(f"`{command}` needs photographs or folders. See --help.")
  if command == "compare" and len(paths) != 2:
    raise UserError("`compare` needs two workdirs or two results files. See --help.")
  check_choice("The command", command, _COMMANDS)
  needed, optional = _COMMANDS[command]
  given = {name for name in _FLAGS if _FLAGS[name].value not in (None, "")}
  what = f"`{command}`"
  if missing := needed - given:
    raise UserError(f"{what} needs --{min(missing)}. See --help.")
  if extra := given - needed - optional:
    raise UserError(f"{what} takes no --{min(extra)}. See --help.")
  if settings and command in ("score", "compare", "check"):
    raise UserError(f"{what} takes no --config.{min(settings)}. See --help.")
  if _FLAGS.svg and not _FLAGS.draw:
    raise UserError("--svg needs --draw=FOLDER.")
  if given & set(_ADDRESS):
    _check_address(given)
  if command == "caption" and (_FLAGS.count or 1) > _MOST_CAPTIONS:
    raise UserError(f"`caption` takes a --count of at most {_MOST_CAPTIONS}.")
  values = _FLAGS.flag_values_dict()
  return command, types.SimpleNamespace(**values, paths=paths, settings=settings)


def _check_address(given: set[str]) -> None:
  if missing := set(_ADDRESS) - given:
    raise UserError(f"--{min(given & set(_ADDRESS))} needs --{min(missing)} too.")
  port = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", _FLAGS.coordinator)
  if not port or not 0 < int(port[1]) < 2**16:
    raise UserError(f"--coordinator is {_FLAGS.coordinator!r}, not HOST:PORT.")
  if _FLAGS.process_id >= _FLAGS.num_processes:
    raise UserError("--process_id counts from 0, and must be below --num_processes.")


def _run(command: str, given: types.SimpleNamespace, arguments: list[str]) -> None:
  sgcap_jax.tune_process()
  from sgcap_jax import _commands
  from sgcap_jax._pipeline.config import trust
  from sgcap_jax._runtime import hosts, terminal

  with contextlib.ExitStack() as stack:
    if given.distributed or given.coordinator:
      address = (getattr(given, name) for name in _ADDRESS)
      stack.enter_context(hosts.joined(given.dead_after or hosts.DEAD_AFTER, *address))
    stack.enter_context(terminal.owned(arguments, is_quiet=not hosts.is_leader()))
    stack.enter_context(trust.trusting(",".join(given.trust or ())))
    getattr(_commands, command)(given)


if __name__ == "__main__":
  sys.exit(main())
