"""The command line. `sgcap --help` lists its commands."""

import argparse
import contextlib
import dataclasses
import functools
import gc
import io
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import sgcap_jax
from sgcap_jax._errors import UserError, check_choice, explain
from sgcap_jax._runtime import terminal
from sgcap_jax._runtime.terminal import escaped

__all__ = ["main"]

_FLAGS = {
  "config": "A config, as FILE.py or FILE.py:ARGUMENT, or a run's config.json.",
  "workdir": "The run's folder.",
  "split": "train, val or, by default, test.",
  "checkpoint": "STAGE[:best|last|STEP], in place of the run's best checkpoint.",
  "ensemble": "Other workdirs, separated by commas, that decode along with --workdir.",
  "trust": "A module in which stored settings may name any target. It may be repeated.",
  "focus": "What to write about: 'red car', or 'dog, on, sofa'.",
  "graphs": "A file of graphs to write about, as `parse` prints them, perhaps edited.",
  "count": "The number of captions for each photograph, at most 256.",
  "draw": "A folder for a picture of each photograph with its graph.",
  "svg": "With --draw, write SVG in place of PNG.",
  "format": "jsonl, the default; txt, a file for each photograph; or metadata, Hugging "
  "Face's metadata.jsonl. A photograph that already has its caption is passed over.",
  "prefix": "Text to put before each caption.",
  "seeds": "The seeds to train each row with, separated by commas; by default 0,1,2.",
  "baseline": "The row that the others are tested against; by default the first.",
  "rows": "Of a paper's table, only these rows, separated by commas.",
  "host": "The address to listen on; by default 127.0.0.1, for this machine alone.",
  "port": "The port to listen on; by default 8000. With 0, any free one.",
  "export_graphs": "A .jsonl file to write the graphs to.",
  "results": "A COCO results file.",
  "references": "The true captions, in any format that training reads.",
  "per_image": "A .json file to write each image's scores to.",
  "metrics": "By default Bleu,METEOR,ROUGE_L,CIDEr. There are SPICE and WMD too.",
  "tokenizer": "A tokeniser's MODULE:CLASS, in place of the default one.",
  "vectors": "A word2vec or GloVe file, for WMD.",
  "spice_jars": "The folder of SPICE's extra jars, if they are not in the cache.",
  "out": "A new or empty folder.",
  "peft": "Also write a pretrained captioner's adapter for transformers, in peft/.",
  "distributed": "Join the other hosts of a TPU pod or Slurm job.",
  "coordinator": "HOST:PORT of process 0, to join a job that JAX cannot find.",
  "num_processes": "With --coordinator, the number of processes in the job.",
  "process_id": "With --coordinator, the number of this process, from 0.",
  "dead_after": "Seconds until a silent host or job counts as dead; by default 60.",
}
_SWITCHES = ("svg", "peft", "distributed")  # These flags take no value.
_LEAST_VALUES = {
  "count": 1,
  "num_processes": 1,
  "process_id": 0,
  "dead_after": 2,
  "port": 0,
}
_MOST_VALUES = {"count": 1000, "port": 2**16 - 1}
_ADDRESS = ("coordinator", "num_processes", "process_id")
_HOSTS = ("distributed", *_ADDRESS, "dead_after")
_SCORING = ("metrics", "tokenizer", "vectors", "spice_jars")
_ANY_MODEL = (
  "A run's folder, an export, or OWNER/MODEL[@REVISION] on Hugging Face. By default, "
  "the pretrained captioner and detector, without training."
)


@dataclasses.dataclass(frozen=True)
class _Command:
  """A subcommand's flags and help text. `_commands` implements it."""

  summary: str
  example: str
  required: tuple[str, ...]
  optional: tuple[str, ...]
  flag_help: Mapping[str, str] = dataclasses.field(default_factory=dict)
  paths: str = ""  # Its positional arguments in the usage line, or "" for none.
  takes_settings: bool = True
  when_stopped: str = "Stopped."


COMMANDS = {
  "train": _Command(
    "Prepares the data, trains and scores. Run again, it resumes.",
    "--config=configs/coco.py:small --config.data.root=COCO",
    ("config",),
    ("workdir", "trust", *_HOSTS),
    {"workdir": "The run's folder; by default runs/<config name>."},
    when_stopped="Stopped. The same command goes on from the last save.",
  ),
  "prepare": _Command(
    "Only prepares the data, and prints a summary of them.",
    "--config=configs/custom.py --config.data.root=MINE",
    ("config",),
    ("workdir", "export_graphs", "trust", *_HOSTS),
    {"workdir": "The folder of a started run, to prepare the data of that run."},
    when_stopped="Stopped. The same command goes on from what is already prepared.",
  ),
  "evaluate": _Command(
    "Decodes and scores a split with a checkpoint.",
    "--workdir=runs/demo --split=val --config.decode.beam_size=2",
    ("workdir",),
    ("split", "ensemble", "checkpoint", "trust", *_HOSTS),
  ),
  "caption": _Command(
    "Captions photographs or folders, as lines of JSON or as files.",
    "photos/ --draw=drawn",
    (),
    (
      *("workdir", "focus", "graphs", "count", "draw", "svg"),
      *("format", "out", "prefix", "ensemble", "checkpoint", "trust"),
    ),
    {
      "workdir": _ANY_MODEL,
      "out": "A folder to save the captions in, which mirrors the subfolders. For txt "
      "and metadata it is by default the photographs' own.",
    },
    paths="PATH...",
  ),
  "parse": _Command(
    "Gives the scene graphs of photographs, as a line of JSON each.",
    "photos/",
    (),
    ("workdir", "draw", "svg", "trust"),
    {"workdir": _ANY_MODEL},
    paths="PATH...",
  ),
  "serve": _Command(
    "Serves a web page and a JSON endpoint, to try a model and edit its graphs.",
    "--workdir=runs/demo",
    (),
    ("workdir", "host", "port", "ensemble", "checkpoint", "trust"),
    {"workdir": _ANY_MODEL},
  ),
  "export": _Command(
    "Writes a small folder with a run's model and its card, to share.",
    "--workdir=runs/demo --out=my_model",
    ("workdir", "out"),
    ("checkpoint", "peft", "trust"),
    takes_settings=False,
  ),
  "score": _Command(
    "Scores any system's captions.",
    "--results=captions.json --references=captions_val2014.json --metrics=CIDEr",
    ("results", "references"),
    ("per_image", *_SCORING),
    takes_settings=False,
  ),
  "compare": _Command(
    "Tests whether two runs, or two results files, differ.",
    "runs/a runs/b --split=val",
    (),
    ("references", "split", "trust", *_SCORING),
    paths="A B",
    takes_settings=False,
  ),
  "table": _Command(
    "Trains several rows over several seeds, or a paper's table, and compares them.",
    "--out=runs/ablation --config.data.root=COCO GCN=configs/coco.py:small "
    "'no graphs=configs/coco.py:small graphs.source=none'",
    (),
    ("out", "seeds", "baseline", "split", "rows", "trust", *_HOSTS),
    {
      "out": "A folder for the runs and the table; by default runs/tables.",
      "split": "val or, by default, test.",
    },
    paths="'NAME=CONFIG [KEY=VALUE...]'... | PAPERS_TABLE",
    when_stopped="Stopped. The same command goes on from the last save.",
  ),
  "report": _Command(
    "Writes a page of captions, graphs and attention.",
    "--workdir=runs/demo --out=report.html",
    ("workdir", "out"),
    ("split", "count", "checkpoint", "trust"),
    {"out": "An .html file.", "count": "The number of images to show; by default 40."},
  ),
  "submit": _Command(
    "Packs captions in the format of COCO's test server, which has closed.",
    "--workdir=runs/coco --out=results.zip",
    ("workdir",),
    ("out", "ensemble", "checkpoint", "trust", *_HOSTS),
    {
      "out": "A .zip file; by default in the workdir. It is sent nowhere, as the "
      "server took no submissions after 2025."
    },
  ),
  "check": _Command(
    "Tests this machine's devices against the CPU, without data.",
    "",
    (),
    _HOSTS,
    takes_settings=False,
  ),
}
_OVERVIEW = """\
Image captioning through scene graphs.

usage: sgcap [COMMAND] [FLAGS]

{}

`train` is the default. To begin:

  sgcap caption photo.jpg
  sgcap --config=configs/demo.py --workdir=runs/demo

`sgcap COMMAND --help` gives a command's flags, and `sgcap --version` the version.\
""".format("\n".join(f"  {name:<10}{x.summary}" for name, x in COMMANDS.items()))


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command line, given without the program's name. Returns the exit status."""
  arguments = list(sys.argv[1:] if argv is None else argv)
  if not arguments:
    print(_OVERVIEW, file=sys.stderr)
    return 2
  if isinstance(sys.stdout, io.TextIOWrapper):  # JSON is UTF-8, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
  when_stopped = "Stopped."
  try:
    with terminal.stopping_on_signals():
      if arguments[0] == "help" or {"-h", "-help", "--help"} & set(arguments):
        name = next((x for x in arguments if x in COMMANDS), None)
        print(_parser(name).format_help().rstrip() if name else _OVERVIEW)
      elif "--version" in arguments:
        print(f"sgcap_jax {sgcap_jax.__version__}")
      else:
        name, flags = _parse(arguments)
        when_stopped = COMMANDS[name].when_stopped
        _run(name, flags, arguments)
    sys.stdout.flush()
  except BrokenPipeError:  # The reader closed the pipe early, as `head` does.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 128 + signal.SIGPIPE
  except (UserError, OSError, KeyboardInterrupt) as error:
    status, message = explain(error)
    message = when_stopped if isinstance(error, KeyboardInterrupt) else message
    print(escaped(str(message)), file=sys.stderr)
    return status
  return 0


def _run(name: str, flags: argparse.Namespace, arguments: list[str]) -> None:
  """Runs a command. JAX is imported only here, to keep help and usage errors fast."""
  sgcap_jax.tune_process()
  options = {}
  if name == "train" and not (flags.distributed or flags.coordinator):
    from sgcap_jax._pipeline import finished

    options["note"] = note = finished.Note(flags)
    if lines := note.printed():
      print(
        "This run is finished, and nothing that it read has changed.", file=sys.stderr
      )
      return print(escaped("\n".join(lines)))
  from sgcap_jax import _commands
  from sgcap_jax._pipeline.config import trust
  from sgcap_jax._runtime import hosts

  with contextlib.ExitStack() as stack:
    if flags.distributed or flags.coordinator:
      address = (getattr(flags, flag) for flag in _ADDRESS)
      stack.enter_context(hosts.joined(flags.dead_after or hosts.DEAD_AFTER, *address))
    stack.enter_context(terminal.owned(arguments, is_quiet=not hosts.is_leader()))
    stack.enter_context(trust.trusting(",".join(flags.trust or ())))
    getattr(_commands, name)(flags, **options)


def _parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
  """Parses the command line into the command's name and a namespace of flags.

  The namespace also has `paths`, `settings`, and None for other commands' flags.
  """
  words, options, settings = _sort_arguments(arguments)
  name, *paths = words or ["train"]
  check_choice("The command", name, COMMANDS)
  flags = argparse.Namespace(**dict.fromkeys(_FLAGS), paths=paths, settings=settings)
  try:
    _, unknown = _parser(name).parse_known_args(options, flags)
  except argparse.ArgumentError as error:
    raise UserError(f"{error.argument_name}: {error.message}.") from error
  if mistake := _usage_mistake(name, flags, unknown):
    raise UserError(f"`{name}` {mistake}. See `sgcap {name} --help`.")
  if flags.svg and not flags.draw:
    raise UserError("--svg needs --draw=FOLDER.")
  _check_address(flags)
  return name, flags


def _sort_arguments(
  arguments: list[str],
) -> tuple[list[str], list[str], dict[str, str]]:
  """Splits `arguments` into positional words, flags, and `--config.KEY` settings.

  A flag is joined to its value by "=", or argparse would refuse a value that starts
  with a dash. Settings stay text until a config gives them their types.
  """
  words: list[str] = []
  options, settings = [], {}
  remaining = iter(arguments)
  for argument in remaining:
    flag, equals, value = argument.removeprefix("--").partition("=")
    is_setting = flag.startswith("config.")
    if argument == "--":
      words += remaining
    elif not argument.startswith("-"):
      words.append(argument)
    elif not (is_setting or flag in _FLAGS):
      raise UserError(
        f"{argument.partition('=')[0]} is not a flag. See `sgcap --help`."
      )
    elif flag in _SWITCHES:
      options.append(argument)
    elif not equals and (value := next(remaining, "--")).startswith("--"):
      raise UserError(f"{argument} needs a value: {argument}=VALUE.")
    elif is_setting:
      settings[flag.removeprefix("config.")] = value
    else:
      options.append(f"--{flag}={value}")
  return words, options, settings


def _parser(name: str) -> argparse.ArgumentParser:
  """Builds the parser of one command's flags, which also formats its help."""
  command = COMMANDS[name]
  required = (f"--{flag}={flag.upper()}" for flag in command.required)
  parser = argparse.ArgumentParser(
    usage=" ".join(["sgcap", name, *required, "[FLAGS]", command.paths]).strip(),
    description=command.summary,
    epilog=f"Example: sgcap {name} {command.example}",
    formatter_class=argparse.RawDescriptionHelpFormatter,
    add_help=False,
    allow_abbrev=False,
    exit_on_error=False,
  )
  for flag in command.required + command.optional:
    text = command.flag_help.get(flag, _FLAGS[flag])
    add = functools.partial(parser.add_argument, f"--{flag}", help=text)
    if flag in _SWITCHES:
      add(action="store_true")
    elif flag in _LEAST_VALUES:
      is_beam = (name, flag) == ("caption", "count")
      most = 256 if is_beam else _MOST_VALUES.get(flag, 86_400)
      add(type=functools.partial(_integer, _LEAST_VALUES[flag], most), metavar="N")
    elif flag == "seeds":
      add(
        type=lambda text: [_integer(0, 2**31 - 1, x.strip()) for x in text.split(",")]
      )
    elif flag in ("metrics", "ensemble"):
      add(type=lambda names: [x.strip() for x in names.split(",")] if names else [])
    else:
      add(action="append" if flag == "trust" else "store")
  if command.takes_settings:  # Only for --help: `_sort_arguments` parses settings.
    text = "Sets that key of the config, in place of the config's or the run's value."
    parser.add_argument("--config.KEY", metavar="VALUE", dest="settings", help=text)
  return parser


def _integer(least: int, most: int, text: str) -> int:
  if text.isdecimal() and least <= int(text) <= most:
    return int(text)
  raise argparse.ArgumentTypeError(
    f"{text!r} is not a whole number of at least {least} and at most {most:,}"
  )


def _usage_mistake(name: str, flags: argparse.Namespace, unknown: list[str]) -> str:
  """Describes a missing or unexpected argument ("needs --workdir"), or returns ""."""
  command = COMMANDS[name]
  if flags.paths and not command.paths:
    return f"takes only flags, but was given {flags.paths[0]!r}"
  if name in ("caption", "parse") and not (flags.paths or flags.graphs):
    return "needs photographs or folders"
  if name == "table" and not flags.paths:
    return "needs rows, or the name of a paper's table"
  if name == "compare" and len(flags.paths) != 2:
    return "needs two workdirs or two results files"
  if missing := [flag for flag in command.required if not getattr(flags, flag)]:
    return f"needs --{missing[0]}"
  empty = [flag for flag in ("workdir", "out", "host") if getattr(flags, flag) == ""]
  if empty and name in ("caption", "parse", "serve"):
    return f"was given an empty --{empty[0]}"
  if flags.settings and not command.takes_settings:
    return f"takes no --config.{min(flags.settings)}"
  return f"takes no {unknown[0].partition('=')[0]}" if unknown else ""


def _check_address(flags: argparse.Namespace) -> None:
  """Checks --coordinator, --num_processes and --process_id, which go together."""
  given = {flag for flag in _ADDRESS if getattr(flags, flag) not in (None, "")}
  if not given:
    return
  if missing := set(_ADDRESS) - given:
    raise UserError(f"--{min(given)} needs --{min(missing)} too.")
  port = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", flags.coordinator)
  if not port or not 0 < int(port[1]) < 2**16:
    raise UserError(f"--coordinator is {flags.coordinator!r}, not HOST:PORT.")
  if flags.process_id >= flags.num_processes:
    raise UserError("--process_id counts from 0, and must be below --num_processes.")


def run_and_exit() -> NoReturn:
  """Runs `sys.argv` as the whole process, which is what the `sgcap` program does."""
  status = main()
  if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
    with contextlib.suppress(OSError):
      sys.stdout.flush()
    os._exit(status)  # Python would wait for any compilation in the background.
  gc.freeze()  # Otherwise the last collection of garbage takes most of a second.
  sys.exit(status)


if __name__ == "__main__":
  run_and_exit()
