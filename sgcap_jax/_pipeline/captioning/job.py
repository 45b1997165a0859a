"""Runs a captioner's whole job: prepares, trains both stages, and evaluates."""

import contextlib
import logging

import optax
from ml_collections import ConfigDict

from sgcap_jax import _targets
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.captioning import evaluate
from sgcap_jax._pipeline.captioning.assembly import Assembly, check_fits_parent
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import STAGES, CaptionerSettings
from sgcap_jax._pipeline.forecast import TrainingForecast
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.parsing import load_parser
from sgcap_jax._pipeline.prepare import binding, leaks, resolve
from sgcap_jax._pipeline.prepare.binding import Binding
from sgcap_jax._pipeline.prepare.prepare import Prepared, check_has_images
from sgcap_jax._pipeline.runs import ancestry, language_model, outputs
from sgcap_jax._pipeline.runs.captioner_files import CaptionerFiles
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.journal import Journal
from sgcap_jax._pipeline.runs.lexicon import frequencies, spelling
from sgcap_jax._pipeline.runs.workdir import TrainedOn, Workdir
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import history, hosts, storage
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._records import SPLITS
from sgcap_jax.training import TrainState

_log = logging.getLogger(__name__)


def run(
  config: ConfigDict, workdir: Workdir, parallel: Parallel | None = None
) -> tuple[TrainedModel, dict[str, evaluate.Results]]:
  """Runs or resumes a captioner's job. Returns the model and its results by split."""
  parallel = parallel or Parallel(config.train.parallel)
  devices, parent = parallel.devices, config.train.init_from
  with Journal(workdir.path, devices, parent).kept() as journal:
    with journal.timing("prepare"):
      config = resolve.fitted(config)
      config = resolve.for_devices(config, len(devices), parallel.platform)
      _check_settings(config, workdir)
      config, prepared = _prepare(config, workdir, parallel)
      assembly = Assembly(prepared, workdir.lexicon(), CaptionerSettings.read(config))
    if assembly.settings.sources.is_untrained:
      _keep_untrained(assembly, workdir)
    else:
      _train(assembly, workdir, parallel, journal)
    with journal.timing("evaluate"):
      changes = configs.changes(workdir.config(), config, Effect.NEUTRAL)
      model = TrainedModel.load(workdir, config, on_all_hosts=True)
      evaluation = evaluate.Evaluation(model, prepared, changes, parallel)
      with evaluation.scorers_started():
        return model, {split: evaluation.results(split) for split in ("val", "test")}


def _prepare(
  config: ConfigDict, workdir: Workdir, parallel: Parallel
) -> tuple[ConfigDict, Prepared]:
  """Prepares the data. Returns the config, with inferred keys set, and the data."""
  settings = CaptionerSettings.read(config)
  sources = settings.sources
  binding = Binding(sources, workdir)
  load_parser.check_has_parser(sources, workdir)
  # The captions are quick to read, so they are checked before any feature is computed.
  files = binding.files
  if workdir.is_started() and not binding.has_own_files:
    fingerprints = workdir.fingerprints() | {"captions": files.captions.fingerprint}
    stages.check_same_data(
      config, workdir, workdir.description().data_changes(fingerprints)
    )
  images, captions = files.subset()[0].values(), {}
  needed = SPLITS[1:] if sources.is_untrained else SPLITS
  for split in needed:
    tokens = [x["tokens"] for x in images if x["split"] == split]
    captions[split] = tokens[: sources.data.most_images(split)]
    check_has_images(split, len(captions[split]))
  ancestors = leaks.ancestors_images(sources, workdir)
  plan = None
  if not sources.is_untrained:
    plan = TrainingForecast(settings, workdir, parallel, captions)
  prepared, changes = binding.prepare(plan)
  stages.check_same_data(config, workdir, changes)
  for split in needed:
    check_has_images(split, len(prepared.splits[split]))
  if workdir.is_started():
    prepared = leaks.with_note_on_ancestors(prepared, workdir)
  else:
    ancestors = leaks.with_aliases(prepared, ancestors)
  prepared = leaks.without(prepared, ancestors)
  sizes = [len(prepared.splits[split]) for split in SPLITS]
  _log.info("Images: %d to train on, %d to validate, %d to test.", *sizes)
  texts = [text for example in prepared.splits["train"] for text in example.tokens]
  config = resolve.with_min_length(config, texts)
  trained_on = TrainedOn(leaks.training_images(prepared), ancestors)
  hosts.on_leader(lambda: _open(workdir, config, prepared, trained_on))
  _warn_of_cuts(prepared, language_model.tokens_of(sources, Vocabulary([])))
  return config, prepared


def _train(
  assembly: Assembly, workdir: Workdir, parallel: Parallel, journal: Journal
) -> None:
  settings, splits = assembly.settings, assembly.prepared.splits
  captions = {split: [x.tokens for x in splits[split]] for split in SPLITS}
  plan = TrainingForecast(settings, workdir, parallel, captions)
  train = assembly.training_batches(trims=True)
  validation = assembly.batches("val", trims=True) if splits["val"] else None

  def note_step(step: int) -> None:
    plan.note_step(name, step)

  data = train, validation
  trainer = stages.make_trainer(settings, data, workdir, journal, parallel, note_step)
  names = [name for name in STAGES if settings.train.stages[name].epochs]
  _log.info(
    "During training, the validation score is the CIDEr of greedy captions of the "
    "validation images. The final scores use decode.method=%s.",
    settings.decode.method,
  )
  # All the tasks are built now, so that a mistake in a later one shows at once.
  planned = [
    stages.make_stage(settings.train, name, assembly.task(name), len(train), workdir)
    for name in names
  ]
  plan.note_size(shapes := assembly.param_shapes())
  for position, stage in enumerate(planned):
    name, earlier = stage.name, names[:position]
    with journal.timing(name):
      if is_new := not workdir.is_started():
        plan.check_checkpoints_fit()
      # The weights are drawn first, since two compilations at once slow each other.
      first = _first_params(assembly, workdir, name, earlier)
      if is_new:  # A resumed run finds its programs in XLA's cache.
        for coming in planned:
          trainer.compile_ahead(coming, shapes)
      trainer.run(stage, first)
      del first  # Otherwise it would take memory during the next stage.


def _keep_untrained(assembly: Assembly, workdir: Workdir) -> None:
  """Saves the adapter that changes nothing as step 0, so that the run can be scored."""
  if hosts.on_leader(workdir.is_started):
    return
  seal = workdir.description().seal
  checkpoints = Checkpoints(workdir.checkpoints(STAGES[0]), seal.key if seal else None)
  with contextlib.closing(checkpoints):
    checkpoints.save(TrainState.create(assembly.first_params(), optax.identity()))
  hosts.wait()


def _first_params(
  assembly: Assembly, workdir: Workdir, stage: str, earlier: list[str]
) -> Params:
  """Returns the parameters that `stage` starts from.

  If the stage will resume from a checkpoint, only their shapes are returned.
  """
  stored = workdir.saved(stage)
  if earlier:  # A later stage restarts if all of its checkpoints are damaged.
    hosts.on_leader(lambda: None if stored.owners() else stored.set_aside())
  if stored.steps():
    return assembly.param_shapes()
  if earlier:
    return workdir.params(workdir.best(earlier))
  return assembly.first_params()


def _check_settings(config: ConfigDict, workdir: Workdir) -> None:
  """Runs every check that needs no data, since preparing can take hours."""
  configs.check_trainable(config)
  settings = CaptionerSettings.read(config)
  train, sources = settings.train, settings.sources
  _check_pretrained(settings)
  if not (sources.is_untrained or any(x.epochs for x in train.stages.values())):
    raise UserError("Both stages have 0 epochs. Set one stage's epochs above 0.")
  evaluate.check_settings(settings)
  for name, stage in train.stages.items():
    _targets.resolve(stage.task, f"train.{name}.task")

  _warn_of_lost_checkpoint(workdir)
  if workdir.is_started():
    stages.check_same_settings(config, workdir, STAGES)
    binding.check_features(sources, workdir, graphs_too=True)
    workdir.lexicon()
    workdir.find_best()
    history.read(workdir.path)
  elif sources.parent:
    parent = model_in(sources.parent)
    parent.best()
    if parent.sources().is_untrained:
      raise UserError(f"{parent.path} has learned nothing. Leave out train.init_from.")
    parent.warn_of_edits(config)
    binding.check_features(sources, parent)
    check_fits_parent(settings, parent)


def _check_pretrained(settings: CaptionerSettings) -> None:
  """Checks the settings that only a pretrained captioner has, or may have."""
  sources = settings.sources
  if sources.data.max_train_images == 0 and (
    sources.parent or not sources.is_pretrained
  ):
    raise UserError(
      "data.max_train_images is 0, and only a pretrained captioner without "
      "train.init_from works without training. `sgcap evaluate` scores a trained run."
    )
  if sources.is_pretrained and settings.model.get("rank") == 0:
    raise UserError(
      "model.rank is 0, which leaves a run no weights. To score the model without "
      "training, give --config.data.max_train_images=0 in its place."
    )


def _warn_of_lost_checkpoint(workdir: Workdir) -> None:
  if not (file := workdir.results("test") / outputs.SCORES).exists():
    return
  with storage.parsing_json(file) as scores:
    scored = scores["checkpoint"]
    folder, step = workdir.checkpoints(scored["stage"]), scored["step"]
  if all(kept < step for kept in Checkpoints(folder).steps()):
    _log.warning(
      "The checkpoint %s, which gave the earlier scores, is missing. Training goes on "
      "from what is left, and those scores are kept.",
      folder / str(step),
    )


def _warn_of_cuts(prepared: Prepared, tokens: Vocabulary) -> None:
  max_length = prepared.sources.data.max_length
  texts = (text for x in prepared.splits["train"] for text in x.texts_for(tokens))
  lengths = [len(tokens.encode(text.split())) for text in texts]
  if cut := sum(length > max_length for length in lengths):
    _log.warning(
      "%d of the %d training captions are cut at data.max_length=%d. The longest has "
      "%d %s; raise data.max_length and decode.max_length to learn them whole.",
      *(cut, len(lengths), max_length, max(lengths)),
      "tokens" if prepared.sources.is_pretrained else "words",
    )


def _open(
  workdir: Workdir, config: ConfigDict, prepared: Prepared, trained_on: TrainedOn
) -> None:
  """Creates a new run's files in `workdir`, or updates them when resuming."""
  config = ancestry.pinned(config, prepared.fingerprints)
  train = prepared.splits["train"]
  if workdir.is_started():
    evaluate.check_words(prepared, workdir)
    if (workdir.results("test") / outputs.SCORES).exists():
      # Keep the saved decoding settings, so that they still match the saved scores.
      scoring = ("decode.", "evaluate.metrics", "evaluate.vectors")
      stored = workdir.config()
      config = configs.with_keys_of(config, stored, lambda key: key.startswith(scoring))
    workdir.resume(config)
    if not workdir.has_frequencies():  # Release 0.1.0 saved no n-gram frequencies.
      ngrams = frequencies(train, workdir.lexicon().words)
      workdir.save_frequencies(ngrams)
    return
  if parent := config.train.init_from:
    model_in(parent).check_same_features(prepared.fingerprints)
  lexicon, parser = prepared.fit_lexicon(), prepared.parser
  ngrams = frequencies(train, lexicon.words)
  style = None
  if not prepared.sources.is_pretrained:
    style = spelling(
      train, lexicon.words, model_in(parent).spelling() if parent else None
    )
  files = CaptionerFiles(
    lexicon, trained_on, ngrams, prepared.index, prepared.grounder, style
  )
  hashes = files.hashes() | ({workdir.parser.name: parser.checksum} if parser else {})
  workdir.begin(config, prepared.fingerprints, hashes, len(prepared.splits["val"]))
  files.save(workdir)
  ancestry.record(workdir, parent)
  if parser:
    parser.save(workdir.parser)
