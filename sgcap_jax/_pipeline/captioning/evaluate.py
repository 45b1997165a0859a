"""Decodes a split with a run's checkpoint, and scores the captions."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Collection

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import metrics
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.captioning import grounding, search
from sgcap_jax._pipeline.captioning.assembly import Assembly, check_has_images
from sgcap_jax._pipeline.config import configs, resolve
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.prepare.binding import Binding
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs import features, frequencies, leaks, lexicon, results
from sgcap_jax._pipeline.runs.ensembles import EnsembleRuns
from sgcap_jax._pipeline.runs.results import Scores
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import hosts, storage
from sgcap_jax._runtime.parallel import Parallel, predict_all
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


def check_settings(config: ConfigDict) -> None:
  Sources.of(config).tokenizer()
  metrics.metric_names(config.evaluate.metrics.split(","))
  if (file := config.evaluate.vectors) and not Path(file).is_file():
    raise UserError(f"evaluate.vectors is {file}, which is not a file.")


def settled(config: ConfigDict, members: EnsembleRuns) -> tuple[ConfigDict, list[str]]:
  """The config, fitted and checked, and the changes in it that can change a result."""
  check_settings(config)
  config, stored = resolve.fitted(config), members.first.config()
  configs.check_can_evaluate(stored, config)
  features.check(Sources.of(config), members.first)
  changes = configs.changes(stored, config, Effect.NEUTRAL) + members.changes()
  changes += members.first.accepted_edits(config)
  for run in members.runs[1:]:
    theirs = run.config()
    theirs.train.accept_edited_code = config.train.accept_edited_code
    changes += run.accepted_edits(theirs)
  return config, changes


def check_words(data: ConfigDict, prepared: Prepared, run: Workdir) -> None:
  """Checks a run begun in format 1, which has no seal, against its data's words."""
  if run.description().seal:
    return
  if run.lexicon().words.words != lexicon.count_words(prepared.splits, data).words:
    raise UserError(
      f"{run.path / lexicon.FILES[0]} does not hold the words of the run's data: it "
      "was edited, or is another run's. Restore it from a copy."
    )


def assemble(
  config: ConfigDict, prepared: Prepared, words: lexicon.Lexicon
) -> Assembly:
  sections = config.model, config.train, config.decode
  return Assembly(prepared, words, Sources.of(config), *sections)


def load(config: ConfigDict, members: EnsembleRuns) -> tuple[Assembly, list[str]]:
  """Trained runs' data, and how those and the settings differ from the first's own."""
  config, changes = settled(config, members)
  sources, first = Sources.of(config), members.first
  prepared, data_changes = Binding(sources, first).prepare()
  if not (changes := changes + data_changes):
    check_words(sources.data, prepared, first)
  first.check_same_features(prepared.fingerprints)
  prepared = leaks.with_note_on_ancestors(prepared, first, sources)
  learned = [x for run in members.runs for x in leaks.of_run(run, sources, prepared)]
  if data_changes and _is_benchmark(config, first, prepared, learned):
    images = [x for examples in prepared.splits.values() for x in examples]
    note = f"No file splits these {len(images):,} images, so all of them are scored."
    _log.info("%s", note)
    prepared = dataclasses.replace(
      prepared,
      splits=dict.fromkeys(SPLITS, images),
      notes=[*prepared.notes, note],
      is_benchmark=True,
    )
  return assemble(config, leaks.without(prepared, learned), members.lexicon()), changes


def _is_benchmark(
  config: ConfigDict, run: Workdir, prepared: Prepared, learned: Collection[str]
) -> bool:
  """Whether these data are not the run's own, and only our hash has split them.

  A user who changes the settings of that hash asks for its splits.
  """
  stored, keys = run.config().data, ("split_seed", "val_fraction", "test_fraction")
  if any(stored[key] != config.data[key] for key in keys):
    return False
  known, marks = set(learned), leaks.of_split(prepared, "train").values()
  if 2 * sum(not known.isdisjoint(x) for x in marks) > len(marks):
    return False
  unsplit = copy.deepcopy(config)
  unsplit.data.update(val_fraction=0, test_fraction=0)
  images = Importer(Sources.of(unsplit)).images.values()
  return all(image["split"] == "train" for image in images)


def of_split(
  config: ConfigDict,
  members: EnsembleRuns,
  loaded: tuple[Assembly, list[str]],
  split: str,
  again: bool = False,
) -> Results:
  """The results of what `load` gave. Those that cannot be saved are still returned."""
  parallel, (assembly, changes) = Parallel(config.train.parallel), loaded
  changes = changes + members.checkpoint_changes()
  return decode_and_score(
    assembly, members, config.evaluate, split, parallel, changes, again, True
  )


def decode_and_score(
  assembly: Assembly,
  members: EnsembleRuns,
  settings: ConfigDict,
  split: str,
  parallel: Parallel,
  changes: list[str],
  again: bool = False,
  may_be_read_only: bool = False,
) -> Results:
  """Writes `results/<split>/`, unless it holds these very results and not `again`.

  `settings` is the `evaluate` section. With `changes`, the folder is one of their own.
  """
  prepared = assembly.prepared
  check_choice("--split", split, SPLITS)
  if split not in prepared.emptied:
    check_has_images(split, len(prepared.splits[split]))
  vectors = settings.vectors or assembly.sources.vectors.file
  method = _method(assembly, members, split, settings, vectors)
  method |= {"changes": changes} if changes else {}
  folder = members.first.results(split, changes, list(prepared.fingerprints.values()))
  references = {e.image_id: e.captions for e in prepared.splits[split]}
  if not references:  # `leaks` has left none.
    return Results({"images": 0, **method, "notes": prepared.notes}, {}, {}, [])
  files = [folder / x for x in (results.SCORES, results.CAPTIONS, results.PER_IMAGE)]

  def stored() -> tuple[Scores, dict[str, str], list[Scores]] | None:
    if not again and all(file.exists() for file in files):
      scores = storage.read_json(files[0])
      if all(scores.get(key) == value for key, value in method.items()):
        return scores, coco.read_results(files[1]), storage.read_json(files[2])
    return None

  if found := hosts.on_leader(stored):
    return Results(found[0], found[1], references, found[2])
  captions = make_decoder(assembly, members, parallel, settings.batch_size)(split)

  def score() -> tuple[Scores, list[Scores]]:
    scores = metrics.score_captions(
      captions,
      references,
      method["metrics"],
      vectors=vectors,
      spice_jars=settings.spice_jars,
      per_image=True,
      tokenizer=assembly.tokenizer,
    )
    rows = [
      {"image_id": coco.json_id(i), **x} for i, x in scores.pop("per_image").items()
    ]
    if not prepared.is_benchmark:  # That has no training captions.
      scores |= {"novel_captions": _novel_share(captions.values(), assembly)}
    root = assembly.sources.data.root
    scores |= grounding.scores(prepared.splits[split], captions, root) | method
    if notes := prepared.notes + scores.pop("notes", []):
      scores["notes"] = notes
    contents = scores, coco.result_entries(captions), rows
    named = {file.name: x for file, x in zip(files, contents, strict=True)}
    results.write(folder, named, may_be_read_only)
    return scores, rows

  scores, rows = hosts.on_leader(score)
  return Results(scores, captions, references, rows)


def _novel_share(captions: Collection[str], assembly: Assembly) -> float:
  """The share of the captions that are not, word for word, a training caption."""
  known = {text for x in assembly.prepared.splits["train"] for text in x.tokens}
  written = {assembly.tokenizer.join(text.split()) for text in known}
  return sum(caption not in written for caption in captions) / len(captions)


def method_of(
  members: EnsembleRuns, decode: ConfigDict, settings: ConfigDict
) -> Scores:
  """The weights and settings that decide the scores. `settings` is `evaluate`."""
  edits = members.first.description().edits
  return ({"edited_code": edits} if edits else {}) | {
    "decoding": {"method": decode.method} | search.options_of(decode),
    "checkpoint": members.checkpoints[0]._asdict(),
    "weights": [*map(Workdir.checksum, members.runs, members.checkpoints)],
    "metrics": metrics.metric_names(settings.metrics.split(",")),
  }


def _method(
  assembly: Assembly,
  members: EnsembleRuns,
  split: str,
  settings: ConfigDict,
  vectors: str | None,
) -> Scores:
  """`method_of`, with the splits and any word vectors."""
  sizes = {name: len(images) for name, images in assembly.prepared.splits.items()}
  method = {"split": split, "splits": sizes} | method_of(
    members, assembly.decode, settings
  )
  if vectors and "WMD" in method["metrics"]:
    file, data_dir = Path(vectors), assembly.prepared.data_dir
    method |= {"vectors": file.name, "vectors_hash": digests.joined([file], data_dir)}
  return method


def make_decoder(
  assembly: Assembly, members: EnsembleRuns, parallel: Parallel, batch_size: int
) -> Callable[[str], dict[str, str]]:
  """Maps the name of a split to its captions, by image id."""
  words = assembly.lexicon.words
  compiled = search.Search(
    *members.load(assembly),
    len(words),
    assembly.decode,
    parallel,
    lambda: frequencies.load(members.first),
  )
  captions = compiled.captions(seed=assembly.sources.seed)

  def decode(split: str) -> dict[str, str]:
    data = assembly.batches(split)
    tokens = predict_all(parallel, captions, data, batch_size)[:, 0]
    return {
      x.image_id: words.decode(row, assembly.tokenizer.join)
      for x, row in zip(data.examples, tokens, strict=True)
    }

  return decode
