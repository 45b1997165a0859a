"""Decodes a split with a run's checkpoint, and scores the captions."""

import dataclasses
import functools
import logging
from collections.abc import Collection

from etils.epath import Path

from sgcap_jax import metrics
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import fit, search
from sgcap_jax._pipeline.captioning import grounding
from sgcap_jax._pipeline.captioning.assembly import Assembly, check_has_images
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import CaptionerSettings, DataSettings, Sources
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.prepare import leaks, resolve
from sgcap_jax._pipeline.prepare.binding import Binding
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs import image_hashes, lexicon, outputs
from sgcap_jax._pipeline.runs.outputs import CAPTIONS, PER_IMAGE, SCORES, Scores
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import hosts, storage
from sgcap_jax._runtime.parallel import Parallel, Predict, predict_all
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._records import SPLITS
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Results:
  """A split's captions and their scores.

  Attributes:
    scores: as in `scores.json`.
    captions: by image id.
    references: by image id.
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
  """Refuses settings that the weights do not fit, and fits those left to the data.

  Returns the model, and the changes from its stored settings that can change a result.
  """
  check_settings(model.settings)
  config, stored = resolve.fitted(model.config), model.folder.config()
  model = dataclasses.replace(model, config=config)
  configs.check_can_evaluate(stored, config)
  fit.check_features(model.settings.sources, model.folder)
  changes = configs.changes(stored, config, Effect.NEUTRAL) + model.ensemble_changes()
  for member in model.members:
    member.config.train.accept_edited_code = config.train.accept_edited_code
    changes += member.folder.accepted_edits(member.config)
  return model, changes


def check_words(data: DataSettings, prepared: Prepared, run: Workdir) -> None:
  """Checks a run begun in format 1, which has no seal, against its data's words."""
  if run.description().seal:
    return
  if run.lexicon().words.words != lexicon.count_words(prepared.splits, data).words:
    raise UserError(
      f"{run.path / lexicon.FILES[0]} does not hold the words of the run's data: it "
      "was edited, or is another run's. Restore it from a copy."
    )


@dataclasses.dataclass(frozen=True)
class Evaluation:
  """A trained model with the data to score it on.

  Attributes:
    changes: how its settings and data differ from the run's own. With any, the results
      get a folder of their own.
    may_be_read_only: results that cannot be saved are then still returned.
  """

  model: TrainedModel
  prepared: Prepared
  changes: list[str]
  parallel: Parallel
  may_be_read_only: bool = False

  @classmethod
  def load(cls, model: TrainedModel) -> "Evaluation":
    """Prepares the data that the model's settings name, without any that it learned."""
    model, changes = checked(model)
    sources, run = model.settings.sources, model.folder
    prepared, data_changes = Binding(sources, run).prepare()
    if not (changes := changes + data_changes):
      check_words(sources.data, prepared, run)
    run.check_same_features(prepared.fingerprints)
    prepared = leaks.with_note_on_ancestors(prepared, run, sources)
    learned = [
      x for m in model.members for x in leaks.of_run(m.folder, sources, prepared)
    ]
    if data_changes and _is_benchmark(sources, run, prepared, learned):
      images = [x for examples in prepared.splits.values() for x in examples]
      note = f"No file splits these {len(images):,} images, so all of them are scored."
      _log.info("%s", note)
      prepared = dataclasses.replace(
        prepared,
        splits=dict.fromkeys(SPLITS, images),
        notes=[*prepared.notes, note],
        is_benchmark=True,
      )
    parallel = Parallel(model.settings.train.parallel)
    return cls(model, leaks.without(prepared, learned), changes, parallel, True)

  @functools.cached_property
  def assembly(self) -> Assembly:
    return Assembly(self.prepared, self.model.lexicon, self.model.settings)

  def results(self, split: str, again: bool = False) -> Results:
    """Writes `results/<split>/`, unless it holds these very results and not `again`."""
    prepared = self.prepared
    check_choice("--split", split, SPLITS)
    if split not in prepared.emptied:
      check_has_images(split, len(prepared.splits[split]))
    changes = self.changes + self.model.checkpoint_changes()
    method = self._method(split) | ({"changes": changes} if changes else {})
    folder = self.model.folder.results(
      split, changes, [*prepared.fingerprints.values()]
    )
    references = {e.image_id: e.captions for e in prepared.splits[split]}
    if not references:  # The weights have been trained on every image of the split.
      return Results({"images": 0, **method, "notes": prepared.notes}, {}, {}, [])
    if not again and (
      stored := hosts.on_leader(lambda: _stored_results(folder, method))
    ):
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
    tokens = predict_all(self.parallel, self._search, data, size)[:, 0]
    words, join = self.model.lexicon.words, self.assembly.tokenizer.join
    rows = zip(data.examples, tokens, strict=True)
    return {example.image_id: words.decode(row, join) for example, row in rows}

  @functools.cached_property
  def _search(self) -> Predict:
    return self.model.search(self.parallel).captions(seed=self.assembly.sources.seed)

  @property
  def _vectors(self) -> str | None:
    return self.model.settings.evaluate.vectors or self.assembly.sources.vectors.file

  def _method(self, split: str) -> Scores:
    """Returns the `scoring_method`, with the splits' sizes and any word vectors."""
    sizes = {name: len(images) for name, images in self.prepared.splits.items()}
    method = {"split": split, "splits": sizes} | scoring_method(self.model)
    if self._vectors and "WMD" in method["metrics"]:
      file, data_dir = Path(self._vectors), self.prepared.data_dir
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
      vectors=self._vectors,
      spice_jars=self.model.settings.evaluate.spice_jars,
      per_image=True,
      tokenizer=tokenizer,
    )
    per_image = scores.pop("per_image").items()
    rows = [{"image_id": coco.json_id(i), **row} for i, row in per_image]
    if not prepared.is_benchmark:  # A benchmark has no training captions.
      texts = {text for example in prepared.splits["train"] for text in example.tokens}
      trained_on = {tokenizer.join(text.split()) for text in texts}
      novel = sum(caption not in trained_on for caption in captions.values())
      scores["novel_captions"] = novel / len(captions)
    root = self.assembly.sources.data.root
    scores |= grounding.scores(prepared.splits[split], captions, root) | method
    if notes := prepared.notes + scores.pop("notes", []):
      scores["notes"] = notes
    return scores, rows


def scoring_method(model: TrainedModel) -> Scores:
  """Describes the weights and the settings that decide a model's scores."""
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
  """Reads a folder's scores, captions and per-image scores, if this method made them."""
  if not all((folder / name).exists() for name in (SCORES, CAPTIONS, PER_IMAGE)):
    return None
  scores = storage.read_json(folder / SCORES)
  if any(scores.get(key) != value for key, value in method.items()):
    return None
  captions = coco.read_results(folder / CAPTIONS)
  return scores, captions, storage.read_json(folder / PER_IMAGE)


def _is_benchmark(
  sources: Sources, run: Workdir, prepared: Prepared, learned: Collection[str]
) -> bool:
  """Tells whether these data are not the run's own, and only our hash has split them.

  A user who changes the settings of that hash asks for its splits.
  """
  stored = run.sources()
  keys = ("data.split_seed", "data.val_fraction", "data.test_fraction")
  if any(stored[key] != sources[key] for key in keys):
    return False
  training = leaks.identify(prepared, "train")
  if 2 * len(image_hashes.shared(training, learned)) > len(training):
    return False
  unsplit = dataclasses.replace(sources.data, val_fraction=0.0, test_fraction=0.0)
  images = Importer(dataclasses.replace(sources, data=unsplit)).images.values()
  return all(image["split"] == "train" for image in images)
