"""Loads or trains the scene-graph parser that a captioner needs."""

import logging
import textwrap
from collections.abc import Collection, Mapping

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import ParserSettings, Sources
from sgcap_jax._pipeline.parsing import job
from sgcap_jax._pipeline.parsing.corpus import Corpus, GraphFiles
from sgcap_jax._pipeline.runs import image_hashes, lease, networks
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import hosts
from sgcap_jax.data._captions import caption_files
from sgcap_jax.data._graphs import annotations
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import builders

_log = logging.getLogger(__name__)
_CHOICES = f"""\
This run needs a scene-graph parser. Add one of:
  --config.graphs.parser=WORKDIR   a parser that configs/parser.py has trained
  --config.graphs.root=FOLDER      annotated graphs to train one on, in the files of
{textwrap.indent(annotations.CHOICES, "    ")}
Or do without, if regions.source is detr, grid or files:
  --config.graphs.source=grounded  graphs with boxes, learned from English captions
  --config.graphs.source=captions  graphs without boxes, from similar images' captions
  --config.graphs.source=spatial   relations from the geometry of detected boxes
  --config.graphs.source=files     graphs that you have, named by graphs.files
  --config.graphs.source=none      no graphs"""


def check_has_parser(
  sources: Sources, workdir: Workdir | None
) -> ParserSettings | None:
  """Returns the settings of the run's scene-graph parser, or None if it needs none.

  Raises if the run needs a parser, but the config gives no way to load or train one.
  """
  graphs = sources.graphs
  if not sources.needs_parser:
    return None
  if kept := _kept(sources, workdir):
    return kept.settings
  if graphs.parser and graphs.root:
    raise UserError("Set graphs.parser or graphs.root, but not both.")
  if graphs.parser:
    settings = named(graphs.parser).settings
  elif graphs.root or sources.data.source == "scenes":
    settings = ParserSettings.read(configs.for_parser(sources, None))
    if graphs.root:
      annotations.find(Path(graphs.root), "graphs.root")
  elif sources.data.root or sources.data.captions or sources.data.download:
    raise UserError(_CHOICES)
  else:  # With no data at all, the missing captions are the more useful error.
    raise caption_files.nothing_found(None, sources.data.source)
  if sources.needs_parser_boxes and not networks.reads_pixels(settings):
    raise UserError(
      "This parser reads no pixels, so it has no boxes of its own. Set regions.source "
      "and graphs.objects to detr, or use a parser that reads pixels "
      "(docs/parsers.md)."
    )
  return settings


def obtain_parser(
  sources: Sources,
  workdir: Workdir | None,
  root: Path,
  held_out: Mapping[str, Record],
) -> tuple[TrainedParser | None, list[str]]:
  """Loads or trains the run's scene-graph parser, if the run needs one.

  Returns the parser or None, and notes that say whether the parser was trained on any
  of `held_out`, the images that the captioner does not train on.
  """
  if not sources.needs_parser:
    return None, []
  data_dir = builders.data_dir(sources.data.dir)
  identifiers = image_hashes.identify_captioned(held_out, root, data_dir)
  every_identifier = image_hashes.joined(identifiers)
  parser = _kept(sources, workdir)
  if parser is None and sources.graphs.parser:
    parser = named(sources.graphs.parser)
  elif parser is None:
    parser = _train(sources, workdir, root, every_identifier)
  ours = "of the images that the captioner holds out"
  known = {*parser.coco_ids, *parser.seen}
  if seen := len(image_hashes.shared(identifiers, known)):
    return parser, [f"The parser learned from the graphs of {seen:,} {ours}."]
  if known and set(every_identifier) != set(parser.held_out):
    return parser, [f"The parser learned from the graphs of none {ours}."]
  count = parser.scores["left_out"]["held out"]
  note = f"{count:,} graphs {ours} were left out of the parser's training"
  return parser, [note + ("." if known else ": its graphs have no COCO ids.")]


def named(name: str) -> TrainedParser:
  """Loads the parser that `graphs.parser` names."""
  folder = Workdir(Path(name))
  if parser := TrainedParser.find(folder.parser) or TrainedParser.find(folder.path):
    return parser
  raise UserError(
    f"graphs.parser is {name}, which holds no finished parser. Train one there with "
    "configs/parser.py."
  )


def _carried(workdir: Workdir | None) -> TrainedParser | None:
  if workdir and workdir.is_started():
    return TrainedParser.in_captioner(workdir)
  return None


def _kept(sources: Sources, workdir: Workdir | None) -> TrainedParser | None:
  """Returns the parser saved in `workdir`, or in the run being fine-tuned from.

  It returns None if the settings now name another parser.
  """
  if not (workdir and workdir.is_started()):
    if not sources.parent:
      return None
    workdir = model_in(sources.parent)
  was, now = (
    (x.graphs.parser, x.graphs.root, x.parser) for x in (workdir.sources(), sources)
  )
  # Compare on the leader host, since other hosts may mount the saved paths elsewhere.
  is_other = hosts.on_leader(lambda: was != now)
  return None if is_other else _carried(workdir)


def _has_moved(
  carried: TrainedParser, config: ConfigDict, workdir: Workdir | None
) -> bool:
  """Tells whether `carried`, a parser saved by an older release, can be reused.

  It can if its settings match `config` and its `graphs.root` folder no longer exists.
  Its `key` cannot be compared, since older releases computed that hash differently.
  """
  if not workdir or workdir.has_todays_rules():
    return False
  root = workdir.sources().graphs.root
  is_lost = hosts.on_leader(lambda: bool(root) and not Path(root).exists())
  return is_lost and carried.has_settings(config)


def _train(
  sources: Sources, workdir: Workdir | None, root: Path, held_out: Collection[str]
) -> TrainedParser:
  """Trains a parser, or reuses one. It is cached in `data.dir` for other runs."""
  try:
    config = configs.for_parser(sources, root)
    settings = ParserSettings.read(config)
    corpus = Corpus(settings, GraphFiles(settings.data, "graphs.root"), held_out)
    key, carried = job.key_of(config, corpus), _carried(workdir)
    if carried and (carried.key == key or _has_moved(carried, config, workdir)):
      return carried
    folder = builders.data_dir(sources.data.dir) / "sgcap_parsers" / key
    _log.info("The parser's workdir is %s.", folder)
    workdir = Workdir(folder)
    if all(hosts.gather(bool(finished := TrainedParser.find(workdir.parser)))):
      return finished  # type: ignore[return-value]
    with lease.held(folder, hosts.DEAD_AFTER, waits=True):
      return job.run(config, corpus, workdir)
  except UserError as error:
    raise UserError(
      f"For the parser, whose keys start with `parser.`: {error}"
    ) from error
