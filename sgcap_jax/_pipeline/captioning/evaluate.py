"""Decodes a split with a run's checkpoint, and scores the captions."""

import collections
import dataclasses
import functools
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from etils.epath import Path

from sgcap_jax import metrics
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import search
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.prepare import binding, leaks, resolve
from sgcap_jax._pipeline.prepare.binding import Binding
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.prepare.prepare import Prepared, check_has_images
from sgcap_jax._pipeline.runs import image_hashes, lexicon, outputs
from sgcap_jax._pipeline.runs.outputs import CAPTIONS, PER_IMAGE, SCORES, Scores
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import hosts, storage
from sgcap_jax._runtime.parallel import Parallel, Predict, predict_all
from sgcap_jax._text.tuples import Tuple
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.data._io import names
from sgcap_jax.data._records import SPLITS, Graph, Json
from sgcap_jax.data._store import digests
from sgcap_jax.metrics import _chair, _measures

_log = logging.getLogger(__name__)
_KINDS = {"objects": 1, "attributes": 2, "triples": 3}  # the tuple length of each kind
_INSTANCE_KEYS = {
  *("images", "annotations", "categories"),
  *("id", "image_id", "category_id", "name", "file_name"),
}


@dataclasses.dataclass(frozen=True)
class Results:
  """A split's captions and their scores.

  Attributes:
    scores: the contents of `scores.json`.
    captions: the generated captions, by image id.
    references: the reference captions, by image id.
    per_image: each image's `image_id` and scores, in the order of the captions.
  """

  scores: Scores
  captions: dict[str, str]
  references: dict[str, list[str]]
  per_image: list[Scores]


def check_settings(settings: CaptionerSettings) -> None:
  settings.sources.tokenizer()
  metrics.metric_names(settings.evaluate.metrics.split(","))
  if (file := settings.evaluate.vectors) and not Path(file).is_file():
    raise UserError(f"evaluate.vectors is {file}, which is not a file.")


def checked(model: TrainedModel) -> tuple[TrainedModel, list[str]]:
  """Validates a model's settings, and fills in those that are inferred from data.

  Returns the model, and a list of the overridden settings that can affect results.
  """
  check_settings(model.settings)
  config, stored = resolve.fitted(model.config), model.folder.config()
  model = dataclasses.replace(model, config=config)
  configs.check_can_evaluate(stored, config)
  binding.check_features(model.settings.sources, model.folder)
  changes = configs.changes(stored, config, Effect.NEUTRAL) + model.ensemble_changes()
  for member in model.members:
    member.config.train.accept_edited_code = config.train.accept_edited_code
    changes += member.folder.accepted_edits(member.config)
  return model, changes


def check_words(prepared: Prepared, run: Workdir) -> None:
  """Raises if the vocabulary file of a run made by release 0.1.0 was edited.

  That release saved no checksums, so this rebuilds the vocabulary to compare with.
  """
  if run.description().seal:
    return
  counted = lexicon.count_words(prepared.splits, prepared.sources.data)
  if run.lexicon().words.words != counted.words:
    raise UserError(
      f"{run.path / lexicon.FILES[0]} does not hold the words of the run's data: it "
      "was edited, or is another run's. Restore it from a copy."
    )


@dataclasses.dataclass(frozen=True)
class Evaluation:
  """A trained model with the data to score it on.

  Attributes:
    changes: how the settings and data differ from those of training. If there are any,
      the results are saved in a separate folder.
    may_be_read_only: whether to return results even if they cannot be saved.
  """

  model: TrainedModel
  prepared: Prepared
  changes: list[str]
  parallel: Parallel
  may_be_read_only: bool = False

  @classmethod
  def load(cls, model: TrainedModel) -> "Evaluation":
    """Prepares a model's data, and drops held-out images that it was trained on."""
    model, changes = checked(model)
    sources, run = model.settings.sources, model.folder
    prepared, data_changes = Binding(sources, run).prepare()
    if not (changes := changes + data_changes):
      check_words(prepared, run)
    run.check_same_features(prepared.fingerprints)
    prepared = leaks.with_note_on_ancestors(prepared, run)
    learned = [
      x for m in model.members for x in leaks.learned_images(m.folder, prepared)
    ]
    if data_changes and _is_benchmark(run, prepared, learned):
      data = sources.data.without_split_limits()
      if data.max_images == run.sources().data.max_images:  # It is not the user's flag.
        data = dataclasses.replace(data, max_images=None)
      if data != sources.data:
        prepared, _ = Binding(dataclasses.replace(sources, data=data), run).prepare()
      images = [x for examples in prepared.splits.values() for x in examples]
      note = f"No file splits these {len(images):,} images, so all of them are scored."
      _log.info("%s", note)
      prepared.notes.append(note)
      prepared.splits = dict.fromkeys(SPLITS, images)
    parallel = Parallel(model.settings.train.parallel)
    return cls(model, leaks.without(prepared, learned), changes, parallel, True)

  @functools.cached_property
  def assembly(self) -> Assembly:
    return Assembly(self.prepared, self.model.lexicon, self.model.settings)

  def scorers_started(self) -> AbstractContextManager[None]:
    """Returns a context in which METEOR loads once, while the captions are decoded."""
    names = metrics.metric_names(self.model.settings.evaluate.metrics)
    is_needed = "METEOR" in names and hosts.is_leader()
    return _measures.meteor_started() if is_needed else nullcontext()

  def results(self, split: str, again: bool = False) -> Results:
    """Scores a split, and saves the results.

    It returns previously saved results if they still apply, unless `again` is True.
    """
    prepared = self.prepared
    check_choice("--split", split, SPLITS)
    if split not in prepared.emptied:
      check_has_images(split, len(prepared.splits[split]))
    changes = self.changes + self.model.checkpoint_changes()
    method = self._method(split) | ({"changes": changes} if changes else {})
    fingerprints = list(prepared.fingerprints.values())
    folder = self.model.folder.results(split, changes, fingerprints)
    references = {e.image_id: e.captions for e in prepared.splits[split]}
    if not references:  # The weights have been trained on every image of the split.
      return Results({"images": 0, **method, "notes": prepared.notes}, {}, {}, [])
    stored = None if again else hosts.on_leader(lambda: _stored_results(folder, method))
    if stored:
      return Results(stored[0], stored[1], references, stored[2])
    captions = self.decode(split)

    def score_and_write() -> tuple[Scores, list[Scores]]:
      scores, rows = self._score(split, captions, references, method)
      files = {SCORES: scores, CAPTIONS: coco.result_entries(captions), PER_IMAGE: rows}
      outputs.write_results(folder, files, self.may_be_read_only)
      return scores, rows

    scores, rows = hosts.on_leader(score_and_write)
    return Results(scores, captions, references, rows)

  def decode(self, split: str) -> dict[str, str]:
    """Returns the split's captions, by image id."""
    data, size = self.assembly.batches(split), self.model.settings.evaluate.batch_size
    like = max(len(self.prepared.splits[name]) for name in SPLITS[1:])
    tokens = predict_all(self.parallel, self._search, data, size, like)[:, 0]
    self.model.warn_of_cuts(tokens)
    texts = self.model.vocabulary.decode(tokens)
    return {x.image_id: text for x, text in zip(data.examples, texts, strict=True)}

  def decode_one(self, split: str, row: int) -> str:
    """Returns the caption of the image in `row` of a split."""
    batch = self.assembly.batches(split).load(np.full(len(self.parallel.devices), row))
    tokens = np.asarray(self._search(self.parallel.shard(batch)))
    return self.model.vocabulary.decode(tokens[0, 0, 0])

  @functools.cached_property
  def _search(self) -> Predict:
    return self.model.search(self.parallel).captions(seed=self.model.settings.seed)

  def _vectors(self) -> str | None:
    return self.model.settings.evaluate.vectors or self.prepared.sources.vectors.file

  def _method(self, split: str) -> Scores:
    """Describes how `split` is scored, to tell whether saved results still apply."""
    sizes = {name: len(images) for name, images in self.prepared.splits.items()}
    method = {"split": split, "splits": sizes} | scoring_method(self.model)
    if (vectors := self._vectors()) and "WMD" in method["metrics"]:
      file, data_dir = Path(vectors), self.prepared.data_dir
      method |= {"vectors": file.name, "vectors_hash": digests.joined([file], data_dir)}
    return method

  def _score(
    self,
    split: str,
    captions: dict[str, str],
    references: dict[str, list[str]],
    method: Scores,
  ) -> tuple[Scores, list[Scores]]:
    """Returns the split's scores, and each image's."""
    prepared, tokenizer = self.prepared, self.assembly.tokenizer
    scores = metrics.score_captions(
      captions,
      references,
      method["metrics"],
      vectors=self._vectors(),
      spice_jars=self.model.settings.evaluate.spice_jars,
      per_image=True,
      tokenizer=tokenizer,
    )
    per_image = scores.pop("per_image").items()
    rows = [{"image_id": coco.json_id(i), **row} for i, row in per_image]
    if _has_own_training_split(self.model.folder, prepared):
      texts = {text for example in prepared.splits["train"] for text in example.tokens}
      novel = sum(" ".join(tokenizer.split(x)) not in texts for x in captions.values())
      scores["novel_captions"] = novel / len(captions)
    root = prepared.sources.data.root
    scores |= _grounding_scores(prepared.splits[split], captions, root) | method
    if notes := prepared.notes + scores.pop("notes", []):
      scores["notes"] = notes
    return scores, rows


def scoring_method(model: TrainedModel) -> Scores:
  """Describes the weights, decoding and metrics that determine a model's scores."""
  edits, decode = model.folder.description().edits, model.settings.decode
  return ({"edited_code": edits} if edits else {}) | {
    "decoding": {"method": decode.method} | search.options_of(decode),
    "checkpoint": model.checkpoint._asdict(),
    "weights": [x.folder.checksum(x.checkpoint) for x in model.members],
    "metrics": metrics.metric_names(model.settings.evaluate.metrics.split(",")),
  }


def _stored_results(
  folder: Path, method: Scores
) -> tuple[Scores, dict[str, str], list[Scores]] | None:
  """Reads the results in `folder`, or returns None unless they match `method`."""
  if not all((folder / name).exists() for name in (SCORES, CAPTIONS, PER_IMAGE)):
    return None
  scores = storage.read_json(folder / SCORES)
  if any(scores.get(key) != value for key, value in method.items()):
    return None
  captions = coco.read_results(folder / CAPTIONS)
  return scores, captions, storage.read_json(folder / PER_IMAGE)


def _has_own_captions(run: Workdir, prepared: Prepared) -> bool:
  return prepared.fingerprints["captions"] == run.fingerprints()["captions"]


def _may_hide_own_images(run: Workdir, prepared: Prepared) -> bool:
  """Tells whether these data could hold the run's training images unnoticed.

  They could if they use its imported feature files, and its list of images is gone.
  """
  is_imported = prepared.sources.regions.source == "files"
  if not is_imported or leaks.stores_of(run, prepared, "captions", "regions"):
    return False
  old, new = (x["regions"].inputs for x in (run.fingerprints(), prepared.fingerprints))
  return all(old.get(name) == new[name] for name in new.keys() - {"the images"})


def _has_own_training_split(run: Workdir, prepared: Prepared) -> bool:
  old, new = run.sources().data, prepared.sources.data
  is_cut_alike = old.most_images("train") == new.most_images("train")
  return is_cut_alike and old.subset == new.subset and _has_own_captions(run, prepared)


def _is_benchmark(run: Workdir, prepared: Prepared, learned: Collection[str]) -> bool:
  """Tells whether the data are a new, unsplit data set, to be scored as a whole.

  It is False if the user asked for a split by changing the split's seed or fractions.
  """
  stored, sources = run.sources(), prepared.sources
  keys = ("data.split_seed", "data.val_fraction", "data.test_fraction")
  if any(stored[key] != sources[key] for key in keys):
    return False
  if _has_own_captions(run, prepared) or _may_hide_own_images(run, prepared):
    return False
  training = leaks.identify(prepared, "train")
  if 2 * len(image_hashes.shared(training, learned)) > len(training):
    return False
  unsplit = dataclasses.replace(sources.data, val_fraction=0.0, test_fraction=0.0)
  images = Importer(dataclasses.replace(sources, data=unsplit)).images.values()
  return all(image["split"] == "train" for image in images)


def _grounding_scores(
  examples: Sequence[StoredExample], captions: Mapping[str, str], root: str | None
) -> dict[str, Json]:
  """Computes CHAIR and the scene graphs' precision and recall, for English data."""
  if not retrieval.is_english_enough([example.captions for example in examples]):
    return {}
  scores: dict[str, Json] = {}
  if examples[0].graph is not None:
    scores["graph_tuples"] = _tuple_scores(examples)
  if root and (objects := _annotated(examples, Path(root))):
    references = {x.image_id: x.captions for x in examples}
    scores |= metrics.chair(captions, references, objects)
  return scores


def _tuple_scores(examples: Sequence[StoredExample]) -> dict[str, dict[str, float]]:
  """Scores the scene graphs against the tuples parsed from reference captions."""
  both, held, stated = (collections.Counter[int]() for _ in range(3))
  for example in examples:
    ours = _tuples(example.graph or Graph.empty())
    theirs = {*map(retrieval.as_labels, retrieval.stated(example.captions))}
    for counter, tuples in ((both, ours & theirs), (held, ours), (stated, theirs)):
      counter.update(map(len, tuples))
  return {
    kind: {"precision": both[n] / held[n], "recall": both[n] / max(1, stated[n])}
    for kind, n in _KINDS.items()
    if held[n]
  }


def _tuples(graph: Graph) -> set[Tuple]:
  described = zip(graph.labels, graph.attributes, strict=True)
  tuples: list[Tuple] = [
    (label, x) for label, attributes in described for x in attributes
  ]
  tuples += [(s, retrieval.in_base_form(p), o) for s, p, o in graph.triples()]
  return {*map(retrieval.as_labels, [*tuples, *zip(graph.labels)])}


def _annotated(
  examples: Sequence[StoredExample], root: Path
) -> dict[str, set[str]] | None:
  """Returns each image's COCO object classes, or None if any image is unannotated."""
  photos = {x.image_id: names.stem(x.file_name) for x in examples}
  wanted, classes = set(photos.values()), dict[str, set[str]]()
  # Read the validation files first: they are smaller and hold Karpathy's test split.
  for file in sorted(storage.children(root / "annotations"), reverse=True):
    if file.match("instances_*.json") and wanted - classes.keys():
      try:
        classes |= _read_instances(file)
      except (ValueError, LookupError, TypeError, OSError) as error:
        _log.warning("%s cannot be read for CHAIR: %r.", file, error)
  return None if wanted - classes.keys() else {i: classes[photos[i]] for i in photos}


def _read_instances(file: Path) -> dict[str, set[str]]:
  """Reads each image's object classes. Returns {} unless the file uses COCO's 80."""

  def without_outlines(entry: dict[str, Json]) -> dict[str, Json]:
    return {key: entry[key] for key in _INSTANCE_KEYS.intersection(entry)}

  content = json.loads(file.read_bytes(), object_hook=without_outlines)
  labels = {x["id"]: x["name"] for x in content["categories"]}
  if set(labels.values()) != _chair.CLASSES:
    return {}
  classes = collections.defaultdict(set)
  for x in content["annotations"]:
    classes[x["image_id"]].add(labels[x["category_id"]])
  return {names.stem(x["file_name"]): classes[x["id"]] for x in content["images"]}
