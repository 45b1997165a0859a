"""Scores a trained parser's recalls on a split."""

import functools
import logging

import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.parsing.corpus import Corpus
from sgcap_jax._pipeline.runs import networks, outputs
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import hosts
from sgcap_jax._runtime.parallel import Data, Parallel, predictions
from sgcap_jax.data._records import SPLITS
from sgcap_jax.metrics import _recall
from sgcap_jax.models import FrequencyBaseline
from sgcap_jax.structs import GraphBatch
from sgcap_jax.tasks._parsing import Parsing
from sgcap_jax.vision import _backbones

_log = logging.getLogger(__name__)
_CUTOFF = 50
_COMPARED = f"PredCls/R@{_CUTOFF}"
_MOST_COUNTS = 10**8  # A baseline's table of so many counts takes about a gigabyte.


def check_same_splits(corpus: Corpus, workdir: Workdir) -> None:
  """Refuses a run of release 0.1.0 whose graphs would now be split differently."""
  if not workdir.description().seal and not corpus.is_split_by_ids_alone():
    raise UserError(
      f"{workdir.path} was begun by release 0.1.0, which split these graphs otherwise, "
      "so it would now be scored on images that it was trained on. It still parses, "
      "and results/ has its scores. To train or score again, name a new --workdir."
    )


def corpus_for(model: TrainedModel, split: str) -> Corpus:
  """Returns graphs in a parser's labels, without images of `split` that it learned."""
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
  parser, workdir, config = model.parser, model.folder, model.config
  assert parser is not None
  configs.check_can_evaluate(workdir.config(), config)
  settings, corpus = ParserSettings.read(config), corpus_for(model, split)
  frozen = {}
  if corpus.reads_pixels:
    was = {"regions.backbone": parser.backbone}
    workdir.require_inputs(was, corpus.fingerprints["photos"].settings)
    frozen = parser.frozen
    if not settings.regions.cache:
      frozen["backbone"] = _backbones.load(settings.regions.backbone).convolutions()
  changes = configs.changes(workdir.config(), config, Effect.RESUMABLE)
  changes += workdir.accepted_edits(config)
  changes += workdir.data_changes(corpus.fingerprints)
  weights = parser.params["relations"], frozen
  parallel = Parallel(settings.train.parallel)
  return score(settings, corpus, workdir, split, weights, parallel, changes, True)


def score(
  settings: ParserSettings,
  corpus: Corpus,
  workdir: Workdir,
  split: str,
  weights: tuple[Params, PyTree],
  parallel: Parallel,
  changes: list[str] | None = None,
  may_be_read_only: bool = False,
) -> Scores:
  """Scores the parameters and the frozen networks, and writes to `results/` too."""
  parsing = networks.make_parsing(settings, *map(len, corpus.vocabulary))
  data, size = corpus.inputs(split), settings.validation_batch_size
  scores, rows = _recalls(parsing, weights, data, size, parallel)
  if split == "val":
    scores |= _against_counting(scores, corpus, parsing, size, parallel)
  images = zip(corpus.graph_batches(split).images, rows, strict=True)
  per_image = [{"image_id": image.image_id, **row} for image, row in images]
  scores |= _method(corpus, workdir, split) | ({"changes": changes} if changes else {})
  folder = workdir.results(split, changes or [], list(corpus.fingerprints.values()))
  files = {outputs.SCORES: scores, outputs.PER_IMAGE: per_image}
  hosts.on_leader(lambda: outputs.write_results(folder, files, may_be_read_only))
  return scores


def _against_counting(
  scores: Scores, corpus: Corpus, parsing: Parsing, batch_size: int, parallel: Parallel
) -> Scores:
  """Scores the frequency baseline on validation, and warns if the parser is worse."""
  classes, predicates = parsing.model.num_classes, parsing.model.num_predicates
  if classes**2 * predicates > _MOST_COUNTS:
    return {"frequency_baseline": None}
  model = FrequencyBaseline(classes, predicates)
  counts = model.initial_params({}, corpus.graph_batches("train").graphs(), None)
  baseline = Parsing(model, max_objects=parsing.max_objects)
  data = corpus.graph_batches("val")
  theirs = _recalls(baseline, (counts, {}), data, batch_size, parallel)[0][_COMPARED]
  if scores[_COMPARED] < theirs:
    _log.warning(
      "This parser loses to the frequency baseline on validation: %s is %.3f against "
      "%.3f. Train it longer or on more graphs, or use a model with a frequency prior, "
      "as in configs/parser.py:small,fusion or labels,fusion.",
      *(_COMPARED, scores[_COMPARED], theirs),
    )
  return {"frequency_baseline": {_COMPARED: theirs}}


def _method(corpus: Corpus, workdir: Workdir, split: str) -> Scores:
  summary = corpus.summary()
  method = {"split": split, **summary[split], "left_out": summary["left_out"]}
  method["checkpoint"] = workdir.best(["relations"])._asdict()
  if not corpus.reads_pixels:
    method["unavailable"] = dict.fromkeys(("SGCls", "SGGen"), "no pixels are read")
  return method


def ranks_of_batch(
  parsing: Parsing, params: Params, frozen: PyTree, batch: GraphBatch
) -> tuple[Array, Array, Array]:
  """Returns each true triple's rank in each mode, with its predicate and its mask."""
  ranks, graph = parsing.ranks(params, frozen, batch), batch.graph
  places = jnp.concatenate([ranks[mode] for mode in parsing.modes], axis=1)
  return places, graph.predicates, graph.relation_mask


def _recalls(
  parsing: Parsing,
  weights: tuple[Params, PyTree],
  data: Data,
  batch_size: int,
  parallel: Parallel,
) -> tuple[Scores, list[dict[str, float]]]:
  """Computes the recalls, and each image's R@50. `ng` means no graph constraint."""
  prefixes = [f"{mode}/{kind}" for mode in parsing.modes for kind in ("", "ng")]
  tallies = [_recall.Recall(parsing.model.num_predicates) for _ in prefixes]

  per_image = []
  mapped = parallel.map(functools.partial(ranks_of_batch, parsing), is_update=False)
  ranks = functools.partial(mapped, *parallel.replicate(weights))
  for rows in predictions(parallel, ranks, data, batch_size):
    for places, predicates, mask in zip(*rows, strict=True):
      for tally, row in zip(tallies, places, strict=True):
        tally.add(row[mask], predicates[mask])
      hits = (places[::2, mask] < _CUTOFF).mean(axis=1).tolist()
      names = (f"{mode}/R@{_CUTOFF}" for mode in parsing.modes)
      per_image.append(dict(zip(names, hits, strict=True)))
  scores = {
    prefix + name: value
    for prefix, tally in zip(prefixes, tallies, strict=True)
    for name, value in tally.scores().items()
  }
  return scores, per_image
