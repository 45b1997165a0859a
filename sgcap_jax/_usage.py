"""The commands and their flags, and the help that describes them."""

import textwrap
from typing import NamedTuple

from absl import flags

from sgcap_jax._pipeline.captioning.coco_server import SERVER_IS_CLOSED

FLAGS = flags.FlagValues()
for _name, _help in {
  "config": "A config, as FILE.py or FILE.py:ARGUMENT, or a run's own config.json.",
  "workdir": "The run's folder.",
  "split": "train, val or, by default, test.",
  "checkpoint": "STAGE[:best|last|STEP], in place of the run's best.",
  "focus": "What to write about: 'red car', or 'dog, on, sofa'.",
  "draw": "A folder for a picture of each photograph with its graph.",
  "export_graphs": "A .jsonl file to write the graphs to.",
  "results": "A COCO results file.",
  "references": "The true captions, in any format that training reads.",
  "per_image": "A .json file to write each image's scores to.",
  "tokenizer": "A MODULE:CLASS in place of the default.",
  "vectors": "A word2vec or GloVe file, for WMD.",
  "spice_jars": "The folder of SPICE's extra jars, if they are not in the cache.",
  "out": "Where to write.",
  "coordinator": "HOST:PORT of process 0, to join a job that JAX cannot find.",
}.items():
  flags.DEFINE_string(_name, None, _help, flag_values=FLAGS)
for _name, _help in {
  "metrics": "By default Bleu,METEOR,ROUGE_L,CIDEr. There are SPICE and WMD too.",
  "ensemble": "Other workdirs, with commas between, that decode along with --workdir.",
}.items():
  flags.DEFINE_list(_name, None, _help, flag_values=FLAGS)
flags.DEFINE_multi_string("trust", None, "", FLAGS)
# absl would append a clause of its own to the help of a flag that may be repeated.
FLAGS[
  "trust"
].help = "A module in which stored settings may name any target. Repeat it for several."
flags.DEFINE_integer("count", None, "How many.", 1, 1000, FLAGS)
for _name, _least, _help in (
  ("num_processes", 1, "With --coordinator, how many there are."),
  ("process_id", 0, "With --coordinator, this one's number, from 0."),
  ("dead_after", 2, "Seconds until a silent host or job counts as dead; 60."),
):
  flags.DEFINE_integer(_name, None, _help, _least, 86_400, flag_values=FLAGS)
flags.DEFINE_bool("svg", None, "With --draw, SVG in place of PNG.", FLAGS)
flags.DEFINE_bool(
  "distributed", None, "Join the other hosts of a TPU pod or Slurm job.", FLAGS
)


class Command(NamedTuple):
  does: str
  example: str
  needs: tuple[str, ...]  # flags
  takes: tuple[str, ...]  # the others
  own_help: tuple[tuple[str, str], ...] = ()  # by flag, in place of the general one
  paths: str = ""  # its arguments that are not flags
  takes_settings: bool = True
  note: str = ""  # for its help
  when_stopped: str = "Stopped."


ADDRESS = ("coordinator", "num_processes", "process_id")
_HOSTS = ("distributed", *ADDRESS, "dead_after")
_SCORING = ("metrics", "tokenizer", "vectors", "spice_jars")
_RUN = ("checkpoint", "trust")
_MODEL = (
  "workdir",
  "A run's folder, an export, or OWNER/MODEL[@REVISION] on Hugging Face.",
)
COMMANDS = {
  "train": Command(
    "Prepares the data, trains and scores. Run again, it resumes.",
    "--config=configs/coco.py:small --config.data.root=COCO",
    ("config",),
    ("workdir", "trust", *_HOSTS),
    (("workdir", "The run's folder; by default runs/<config name>."),),
    when_stopped="Stopped. The same command goes on from the last save.",
  ),
  "prepare": Command(
    "Only prepares the data, and sums them up.",
    "--config=configs/custom.py --config.data.root=MINE",
    ("config",),
    ("workdir", "export_graphs", "trust", *_HOSTS),
    (("workdir", "A started run, whose data these then are."),),
    when_stopped="Stopped. The same command goes on from what is already prepared.",
  ),
  "evaluate": Command(
    "Decodes and scores a split with a checkpoint.",
    "--workdir=runs/demo --split=val --config.decode.beam_size=2",
    ("workdir",),
    ("split", "ensemble", *_RUN, *_HOSTS),
  ),
  "caption": Command(
    "Captions photographs, or folders of them, as a line of JSON each.",
    "--workdir=runs/demo photos/ --draw=drawn",
    ("workdir",),
    ("focus", "count", "draw", "svg", *_RUN),
    (_MODEL, ("count", "Captions for each photograph, at most 256.")),
    "PATH...",
  ),
  "parse": Command(
    "Gives the scene graphs of photographs, as a line of JSON each.",
    "--workdir=runs/demo photos/",
    ("workdir",),
    ("draw", "svg", "trust"),
    (_MODEL,),
    "PATH...",
  ),
  "export": Command(
    "Writes a small folder with a run's model and its card, to share.",
    "--workdir=runs/demo --out=my_model",
    ("workdir", "out"),
    _RUN,
    (("out", "A new or empty folder."),),
    takes_settings=False,
  ),
  "score": Command(
    "Scores any system's captions.",
    "--results=captions.json --references=captions_val2014.json --metrics=CIDEr",
    ("results", "references"),
    ("per_image", *_SCORING),
    takes_settings=False,
  ),
  "compare": Command(
    "Tests whether two runs, or two results files, differ.",
    "runs/a runs/b --split=val",
    (),
    ("references", "split", "trust", *_SCORING),
    paths="A B",
    takes_settings=False,
  ),
  "report": Command(
    "Writes a page of captions, graphs and attention.",
    "--workdir=runs/demo --out=report.html",
    ("workdir", "out"),
    ("split", "count", *_RUN),
    (("out", "An .html file."), ("count", "Images on the page; 40.")),
  ),
  "submit": Command(
    "Packs captions in the format of COCO's test server, which has closed.",
    "--workdir=runs/coco --out=results.zip",
    ("workdir",),
    ("out", "ensemble", *_RUN, *_HOSTS),
    (("out", "A .zip file; by default in the workdir."),),
    note=SERVER_IS_CLOSED,
  ),
  "check": Command(
    "Tests this machine's devices against the CPU, without data.",
    "",
    (),
    _HOSTS,
    takes_settings=False,
  ),
}


def overview() -> str:
  lines = (f"  {name:<10}{command.does}" for name, command in COMMANDS.items())
  return "\n".join(
    [
      "Image captioning through scene graphs.\n",
      "Usage: sgcap [COMMAND] [FLAGS]\n",
      *lines,
      "\n`train` is the default. To begin:\n",
      "  sgcap --config=configs/demo.py --workdir=runs/demo\n",
      "`sgcap COMMAND --help` gives a command's flags. There is a --version too.",
    ]
  )


def help_of(name: str) -> str:
  command = COMMANDS[name]
  needed = (f"--{flag}={flag.upper()}" for flag in command.needs)
  own = dict(command.own_help)
  rows = {f"--{x}": own.get(x, FLAGS[x].help) for x in command.needs + command.takes}
  if command.takes_settings:
    rows["--config.KEY"] = "A setting, in place of the config's or the run's own."
  lines = (
    textwrap.fill(f"  {flag:<17}{text}", 88, subsequent_indent=" " * 19)
    for flag, text in rows.items()
  )
  return "\n".join(
    [
      f"{command.does}\n",
      *[textwrap.fill(command.note, 88) + "\n"] * bool(command.note),
      " ".join(["Usage: sgcap", name, *needed, "[FLAGS]", command.paths]).strip()
      + "\n",
      *lines,
      f"\nExample: sgcap {name} {command.example}".rstrip(),
    ]
  )
