"""Trains a scene-graph parser (box proposals, then relations) and scores its recall."""

import dataclasses
import functools
import logging

import jax
import numpy as np
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.config import configs, schema, trust
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.parsing.corpus import Corpus, feature_map
from sgcap_jax._pipeline.runs import ancestry, networks, outputs, own_code
from sgcap_jax._pipeline.runs.journal import Journal
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.runs.workdir import PARSER_STAGES, Workdir
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import compiling, hosts
from sgcap_jax._runtime.parallel import Data, Parallel, Predict, predictions
from sgcap_jax.data._batches.batching import Batched
from sgcap_jax.data._records import SPLITS
from sgcap_jax.data._store import digests
from sgcap_jax.metrics import _recall
from sgcap_jax.models import FrequencyBaseline
from sgcap_jax.structs import GraphBatch
from sgcap_jax.tasks import Task
from sgcap_jax.tasks._detector_parsing import DetectorParsing, DetectorProposals
from sgcap_jax.tasks._parser_tasks import (
  CUTOFF,
  Proposals,
  RankedRelations,
  ranks_of_batch,
)
from sgcap_jax.tasks._parsing import Parsing
from sgcap_jax.training import Stage
from sgcap_jax.vision import _backbones, _owl
from sgcap_jax.vision._per_image import PerImage

_MEASURED_IMAGES = 32
_log = logging.getLogger(__name__)
_COMPARED = f"PredCls/R@{CUTOFF}"
_MOST_COUNTS = 10**8  # A frequency baseline with this many counts takes about 1 GB.


def key_of(config: ConfigDict, corpus: Corpus) -> str:
  """Hashes the settings, code and data that determine a parser's weights."""
  settings = configs.flatten(config.to_dict())
  keys = schema.lacking(schema.Effect.RESUMABLE, settings, "parsing")
  unused = () if config.detector.weights else ("detector.",)
  deciding = {key: settings[key] for key in keys if not key.startswith(unused)}
  deciding |= own_code.hashes(trust.targets(config))
  return digests.of_value([deciding, [r.key for r in corpus.fingerprints.values()]])


def run(
  config: ConfigDict, corpus: Corpus, workdir: Workdir, parallel: Parallel | None = None
) -> TrainedParser:
  """Trains and scores a parser, resuming from `workdir` if it was interrupted."""
  configs.check_trainable(config)
  config = ancestry.pinned(config, corpus.fingerprints)
  settings = ParserSettings.read(config)
  parallel = parallel or Parallel(settings.train.parallel)
  for stage in PARSER_STAGES if corpus.reads_pixels else PARSER_STAGES[1:]:
    if not settings.train.stages[stage].epochs:
      raise UserError(f"train.{stage}.epochs is 0, but this parser needs that stage.")
  with Journal(workdir.path, parallel.devices).kept() as journal:
    with journal.timing("prepare"):
      if finished := _open(config, corpus, workdir):
        return finished
    parsing = networks.make_parsing(settings, *map(len, corpus.vocabulary))
    params, ranks = _train(settings, corpus, parsing, workdir, parallel, journal)
    scorer = _Scorer(settings, corpus, parsing, ranks, parallel)
    with journal.timing("evaluate"):
      for split in ("val", "test"):
        scores = scorer.score(split, workdir, [], may_be_read_only=False)
  photos = corpus.fingerprints.get("photos")
  coco_ids, other_ids = corpus.seen_images()
  parser = TrainedParser(
    config,
    jax.device_get(params),
    *corpus.vocabulary,
    backbone=photos.settings[settings.network.key] if photos else None,
    key=key_of(config, corpus),
    coco_ids=coco_ids,
    scores=scores,
    held_out=sorted(corpus.held_out),
    seen=other_ids,
  )
  hosts.on_leader(lambda: parser.save(workdir.parser))
  return parser


def _open(config: ConfigDict, corpus: Corpus, workdir: Workdir) -> TrainedParser | None:
  """Creates `workdir`, or checks that an existing one matches the config and data.

  Returns the trained parser if `workdir` already holds it, and otherwise None.
  """
  fingerprints = corpus.fingerprints
  if workdir.is_started():
    stages.check_same_settings(config, workdir, PARSER_STAGES)
    stages.check_same_data(
      config, workdir, workdir.description().data_changes(fingerprints)
    )
    finished = TrainedParser.find(workdir.parser)
    if finished and finished.has_settings(config):  # Otherwise, training continues.
      return finished
    check_same_splits(corpus, workdir)
    corpus.summary()  # The graphs are read and checked before anything is written.
    return hosts.on_leader(lambda: workdir.resume(config))
  images = corpus.summary()["val"]["images"]
  return hosts.on_leader(lambda: workdir.begin(config, fingerprints, {}, images))


def _train(
  settings: ParserSettings,
  corpus: Corpus,
  parsing: Parsing,
  workdir: Workdir,
  parallel: Parallel,
  journal: Journal,
) -> tuple[dict[str, Params], Predict]:
  """Trains both stages. Returns the parameters to store, and their `ranks_of_batch`."""
  with journal.timing("features"):
    train, val = corpus.inputs("train"), corpus.inputs("val")
  graphs = corpus.graph_batches("train").graphs
  trainer = stages.make_trainer(settings, (train, val), workdir, journal, parallel)
  key = jax.random.key(settings.seed)
  params: dict[str, Params] = {}
  frozen: dict[str, PyTree] = {}

  def fit(name: str, task: Task, first: Params) -> Stage:
    stage = stages.make_stage(settings.train, name, task, len(train), workdir)
    with journal.timing(name):
      if not workdir.has_checkpoints(name):
        trainer.compile_ahead(stage, first)
      trainer.run(stage, first)
    params[name] = workdir.params(workdir.best([name]))
    return stage

  features = fc_layers = None
  if parsing.finds_objects:
    backbone = networks.load_backbone(settings)
    fc_layers = backbone.fully_connected
    if not settings.regions.cache:
      frozen["backbone"] = backbone.convolutions()
    # Only one host computes the channel statistics. Rounding could otherwise give each
    # host slightly different weights, and so different checksums.
    measured = hosts.on_leader(lambda: _measure_channels(backbone, train).tolist())
    params["channels"] = frozen["channels"] = np.array(measured, np.float32)
    if settings.detector.weights:
      key_name, name, _ = settings.network
      labels = corpus.vocabulary[0]
      queries = hosts.on_leader(
        lambda: _owl.label_queries(labels, name, key_name).tolist()
      )
      params["queries"] = frozen["queries"] = np.array(queries, np.float32)
    one = jax.eval_shape(parsing.batch_features, frozen, train.load(np.zeros(1, int)))
    features = jax.tree.map(lambda x: np.zeros(x.shape[1:], np.float32), one)
    task = proposal_task(settings, parsing, dict(frozen))
    fit("proposals", task, compiling.initialised(task.init, key, features))
    frozen["proposals"] = params["proposals"]

  model = parsing.model
  first = compiling.initialised(parsing.init, key, features)
  classes, predicates = np.zeros(model.num_classes), np.zeros(model.num_predicates)
  for graph in graphs():
    np.add.at(classes, graph.labels, 1)
    np.add.at(predicates, graph.predicates, 1)
  options = settings.train.stages["relations"].task
  relations = RankedRelations(parsing, frozen, classes, predicates, **options)
  stage = fit("relations", relations, model.initial_params(first, graphs(), fc_layers))
  return params, trainer.predictor(stage, params["relations"])


def proposal_task(
  settings: ParserSettings, parsing: Parsing, frozen: PyTree
) -> Proposals | DetectorProposals:
  """Builds the first stage's task, which learns where the objects are."""
  if isinstance(parsing, DetectorParsing):
    return DetectorProposals(parsing, frozen)
  return Proposals(parsing, frozen, **settings.train.stages["proposals"].task)


def _measure_channels(
  backbone: _backbones.Backbone, train: Batched[GraphBatch]
) -> np.ndarray:
  """Returns the [2, D] channel means and deviations that standardise feature maps.

  Unstandardised maps would saturate the parser's GRUs. VGG-16 gets means of 0 and
  deviations of 1, since its pretrained fully connected layers expect unchanged maps.
  """
  rows = np.linspace(0, len(train) - 1, _MEASURED_IMAGES).astype(int)
  if (batch := train.load(rows)).features is None:
    extract = PerImage(feature_map, backbone.convolutions())
    maps = np.stack([*extract(np.asarray(batch.pixels))])
  else:
    maps = np.asarray(batch.features)
  mean, deviation = maps.mean(axis=(0, 1, 2)), maps.std(axis=(0, 1, 2))
  if backbone.fully_connected is not None:
    return np.stack([np.zeros_like(mean), np.ones_like(mean)])
  return np.stack([mean, deviation + 0.1 * deviation.mean() + 1e-6])


def check_same_splits(corpus: Corpus, workdir: Workdir) -> None:
  """Raises if release 0.1.0 began the run and split its graphs differently."""
  if not workdir.description().seal and not corpus.is_split_by_ids_alone():
    raise UserError(
      f"{workdir.path} was begun by release 0.1.0, which split these graphs otherwise, "
      "so it would now be scored on images that it was trained on. It still parses, "
      "and results/ has its scores. To train or score again, name a new --workdir."
    )


def corpus_for(model: TrainedModel, split: str) -> Corpus:
  """Loads the annotated graphs to score a trained parser on.

  On new data, a validation or test split drops the images that the parser has seen.
  """
  check_choice("--split", split, SPLITS)
  parser = model.parser
  assert parser is not None
  make_corpus = functools.partial(
    Corpus,
    ParserSettings.read(model.config),
    held_out=set(parser.held_out),
    vocabulary=(parser.classes, parser.predicates),
  )
  corpus, trained_on = make_corpus(), model.folder.fingerprints()["graphs"]
  if split == "train" or corpus.fingerprints["graphs"] == trained_on:
    check_same_splits(corpus, model.folder)
    return corpus
  return make_corpus(seen={split: [*parser.coco_ids, *parser.seen]})


def evaluate(model: TrainedModel, split: str) -> Scores:
  """Scores a trained parser on one split of the data in its config."""
  parser, workdir, config = model.parser, model.folder, model.config
  assert parser is not None
  configs.check_can_evaluate(workdir.config(), config)
  settings, corpus = ParserSettings.read(config), corpus_for(model, split)
  frozen = {}
  if corpus.reads_pixels:
    was = {settings.network.key: parser.backbone}
    workdir.require_inputs(was, corpus.fingerprints["photos"].settings)
    frozen = parser.frozen
    if not settings.regions.cache:
      frozen["backbone"] = networks.load_backbone(settings).convolutions()
  changes = configs.changes(workdir.config(), config, Effect.RESUMABLE)
  changes += workdir.accepted_edits(config)
  changes += workdir.description().data_changes(corpus.fingerprints)
  parallel = Parallel(settings.train.parallel)
  parsing = networks.make_parsing(settings, *map(len, corpus.vocabulary))
  ranks = _compiled_ranks(parsing, parser.params["relations"], frozen, parallel)
  scorer = _Scorer(settings, corpus, parsing, ranks, parallel)
  return scorer.score(split, workdir, changes, may_be_read_only=True)


def _compiled_ranks(
  parsing: Parsing, params: Params, frozen: PyTree, parallel: Parallel
) -> Predict:
  mapped = parallel.map(functools.partial(ranks_of_batch, parsing), is_update=False)
  return functools.partial(mapped, *parallel.replicate((params, frozen)))


@dataclasses.dataclass(frozen=True)
class _Scorer:
  """Scores a parser. `ranks` is its compiled `ranks_of_batch`."""

  settings: ParserSettings
  corpus: Corpus
  parsing: Parsing
  ranks: Predict
  parallel: Parallel

  def score(
    self, split: str, workdir: Workdir, changes: list[str], may_be_read_only: bool
  ) -> Scores:
    """Returns a split's scores, and writes them into the workdir's `results/`."""
    corpus, summary = self.corpus, self.corpus.summary()
    scores, rows = self._recalls(self.parsing, self.ranks, corpus.inputs(split))
    if split == "val":
      scores["frequency_baseline"] = self._baseline(scores[_COMPARED])
    scores |= {"split": split, **summary[split], "left_out": summary["left_out"]}
    scores["checkpoint"] = workdir.best(["relations"])._asdict()
    if not corpus.reads_pixels:
      scores["unavailable"] = dict.fromkeys(("SGCls", "SGGen"), "no pixels are read")
    if changes:
      scores["changes"] = changes
    images = zip(corpus.graph_batches(split).images, rows, strict=True)
    per_image = [{"image_id": image.image_id, **row} for image, row in images]
    folder = workdir.results(split, changes, list(corpus.fingerprints.values()))
    files = {outputs.SCORES: scores, outputs.PER_IMAGE: per_image}
    hosts.on_leader(lambda: outputs.write_results(folder, files, may_be_read_only))
    return scores

  def _baseline(self, recall: float) -> Scores | None:
    """Scores the frequency baseline on the validation split.

    It warns if the baseline beats `recall`, which is the parser's score.
    """
    parsing = self.parsing
    classes, predicates = parsing.model.num_classes, parsing.model.num_predicates
    if classes**2 * predicates > _MOST_COUNTS:
      return None
    model, batches = FrequencyBaseline(classes, predicates), self.corpus.graph_batches
    counts = model.initial_params({}, batches("train").graphs(), None)
    baseline = Parsing(model, max_objects=parsing.max_objects)
    ranks = _compiled_ranks(baseline, counts, {}, self.parallel)
    theirs = self._recalls(baseline, ranks, batches("val"))[0][_COMPARED]
    if recall < theirs:
      _log.warning(
        "This parser loses to the frequency baseline on validation: %s is %.3f against "
        "%.3f. Train it longer or on more graphs, or use a model with a frequency "
        "prior, as in configs/parser.py:small,fusion or labels,fusion.",
        *(_COMPARED, recall, theirs),
      )
    return {_COMPARED: theirs}

  def _recalls(
    self, parsing: Parsing, ranks: Predict, data: Data
  ) -> tuple[Scores, list[dict[str, float]]]:
    """Returns the recall scores on `data`, and a list of each image's R@50.

    A score whose name has `ng` is computed without the graph constraint.
    """
    prefixes = [f"{mode}/{kind}" for mode in parsing.modes for kind in ("", "ng")]
    tallies = [_recall.Recall(parsing.model.num_predicates) for _ in prefixes]
    per_image = []
    names = [f"{mode}/R@{CUTOFF}" for mode in parsing.modes]
    like = self.corpus.summary()["val"]["images"]  # Validation compiled such batches.
    size = self.settings.evaluate.batch_size
    for rows in predictions(self.parallel, ranks, data, size, like):
      for places, predicates, mask in zip(*rows, strict=True):
        for tally, row in zip(tallies, places, strict=True):
          tally.add(row[mask], predicates[mask])
      per_image += [dict(zip(names, x, strict=True)) for x in rows.recalls().tolist()]
    scores = {
      prefix + name: value
      for prefix, tally in zip(prefixes, tallies, strict=True)
      for name, value in tally.scores().items()
    }
    return scores, per_image
