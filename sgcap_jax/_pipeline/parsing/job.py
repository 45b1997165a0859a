"""Trains a parser: its proposals, and then its relations."""

import jax
import numpy as np
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import fit, stages
from sgcap_jax._pipeline.config import configs, schema, trust
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.parsing import scoring
from sgcap_jax._pipeline.parsing.corpus import Corpus, feature_map
from sgcap_jax._pipeline.runs import ancestry, networks, own_code
from sgcap_jax._pipeline.runs.journal import Journal
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.runs.workdir import PARSER_STAGES, Description, Seal, Workdir
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import history, hosts
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax.data._batches.batching import Batched
from sgcap_jax.data._store import digests
from sgcap_jax.structs import GraphBatch
from sgcap_jax.tasks import Task
from sgcap_jax.tasks._proposals import Proposals
from sgcap_jax.tasks._relations import Relations
from sgcap_jax.vision import _backbones
from sgcap_jax.vision._per_image import PerImage

_MEASURED_IMAGES = 32


def key_of(config: ConfigDict, corpus: Corpus) -> str:
  """Hashes the settings and the data that decide a parser's weights."""
  settings = configs.flatten(config.to_dict())
  keys = schema.lacking(schema.Effect.RESUMABLE, settings, "parsing")
  deciding = {key: settings[key] for key in keys}
  deciding |= own_code.hashes(trust.targets(config))
  return digests.of_value([deciding, [r.key for r in corpus.fingerprints.values()]])


def has_settings(parser: TrainedParser, config: ConfigDict) -> bool:
  """Tells whether a parser was trained with these settings, where they matter."""
  return not configs.changes(parser.config, config, schema.Effect.RESUMABLE)


def run(
  config: ConfigDict, corpus: Corpus, workdir: Workdir, parallel: Parallel | None = None
) -> TrainedParser:
  """Trains and scores a parser, or goes on from where its workdir stopped."""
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
    params, frozen = _train(settings, corpus, workdir, parallel, journal)
    weights = params["relations"], frozen
    with journal.timing("evaluate"):
      for split in ("val", "test"):
        scores = scoring.score(settings, corpus, workdir, split, weights, parallel)
  photos = corpus.fingerprints.get("photos")
  parser = TrainedParser(
    config,
    jax.device_get(params),
    *corpus.vocabulary,
    backbone=photos.settings["regions.backbone"] if photos else None,
    key=key_of(config, corpus),
    coco_ids=corpus.coco_ids(),
    scores=scores,
    held_out=sorted(corpus.held_out),
    seen=corpus.other_identifiers(),
  )
  hosts.on_leader(lambda: parser.save(workdir.parser))
  return parser


def _open(config: ConfigDict, corpus: Corpus, workdir: Workdir) -> TrainedParser | None:
  """Starts the workdir or checks it. Returns its parser, if that is finished."""
  fingerprints = corpus.fingerprints
  if is_started := workdir.is_started():
    fit.check_same_settings(config, workdir, PARSER_STAGES)
    fit.check_same_data(config, workdir, workdir.data_changes(fingerprints))
    finished = TrainedParser.find(workdir.parser)
    if finished and has_settings(finished, config):  # If not, it trains for longer.
      return finished
    scoring.check_same_splits(corpus, workdir)
  images = corpus.summary()["val"]["images"]
  keeps = stages.checkpoint_to_keep(images)

  def start() -> None:
    if is_started:
      return workdir.describe(config, workdir.with_todays_code(config))
    (workdir.path / history.FILE).unlink(missing_ok=True)
    seal = Seal(configs.sealed(config), {})
    code = own_code.hashes(trust.targets(config))
    workdir.describe(config, Description(fingerprints, seal, keeps, code))

  return hosts.on_leader(start)


def _train(
  settings: ParserSettings,
  corpus: Corpus,
  workdir: Workdir,
  parallel: Parallel,
  journal: Journal,
) -> tuple[dict[str, Params], dict[str, PyTree]]:
  """Trains both stages. Returns the parameters to store, and the frozen networks."""
  parsing = networks.make_parsing(settings, *map(len, corpus.vocabulary))
  with journal.timing("features"):
    train, val = corpus.inputs("train"), corpus.inputs("val")
  graphs = corpus.graph_batches("train").graphs
  trainer = stages.make_trainer(
    settings.train,
    (train, val),
    workdir,
    journal,
    seed=settings.seed,
    validation_batch_size=settings.validation_batch_size,
    parallel=parallel,
  )
  key = jax.random.key(settings.seed)
  params: dict[str, Params] = {}
  frozen: dict[str, PyTree] = {}

  def fit(name: str, task: Task, first: Params) -> None:
    stage = stages.make_stage(settings.train, name, task, len(train), workdir)
    with journal.timing(name):
      trainer.run(stage, first)
    params[name] = workdir.params(workdir.best([name]))

  features = fc_layers = None
  if parsing.proposals:
    backbone = _backbones.load(settings.regions.backbone)
    fc_layers = backbone.fully_connected
    if not settings.regions.cache:
      frozen["backbone"] = backbone.convolutions()
    # Only the leader measures, as hosts might round differently and so hash apart.
    measured = hosts.on_leader(lambda: _measure_channels(backbone, train).tolist())
    params["channels"] = frozen["channels"] = np.array(measured, np.float32)
    one = jax.eval_shape(parsing.batch_features, frozen, train.load(np.zeros(1, int)))
    features = np.zeros(one.shape[1:], np.float32)
    task = Proposals(parsing, dict(frozen), **settings.train.stages["proposals"].task)
    fit("proposals", task, jax.jit(parsing.proposals.init)(key, features)["params"])
    frozen["proposals"] = params["proposals"]

  model = parsing.model
  first = jax.jit(parsing.init)(key, features)
  classes, predicates = np.zeros(model.num_classes), np.zeros(model.num_predicates)
  for graph in graphs():
    np.add.at(classes, graph.labels, 1)
    np.add.at(predicates, graph.predicates, 1)
  options = settings.train.stages["relations"].task
  relations = Relations(parsing, frozen, classes, predicates, **options)
  fit("relations", relations, model.initial_params(first, graphs(), fc_layers))
  return params, frozen


def _measure_channels(
  backbone: _backbones.Backbone, train: Batched[GraphBatch]
) -> np.ndarray:
  """Measures the [2, D] mean and deviation by which feature maps are standardised.

  On raw maps the GRUs saturate. VGG-16's stay raw, as its fc6 expects.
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
