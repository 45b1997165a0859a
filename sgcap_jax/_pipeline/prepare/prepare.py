"""Prepares a captioner's data, joined by image id, and summarises them."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Container, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.forecast import TrainingForecast
from sgcap_jax._pipeline.parsing import load_parser
from sgcap_jax._pipeline.prepare import filling, learned_graphs
from sgcap_jax._pipeline.prepare.importing import Importer, Kept
from sgcap_jax._pipeline.runs import language_model, lexicon, outputs
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.grounder import Grounder
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.parser import RunningParser, TrainedParser
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.sources.grounded import GroundedGraphs
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._runtime import hosts
from sgcap_jax._text.vocabulary import UNK, Vocabulary
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._graphs import graph_files, graphs
from sgcap_jax.data._graphs.formats import graph_lines
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import SPLITS, Graph, Record, graph_from_record
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.digests import Fingerprint, hashed_fraction
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
_NO_BOXES = "The {} came without boxes, so each has the whole image as its box."
Images = dict[str, Record]
_EXAMPLES, _TRIPLES, _DUPLICATES = 3, 5, 10


@dataclasses.dataclass
class Prepared:
  """A captioner's data, joined by image id. `prepare` fills in the fields.

  Attributes:
    stores: the caches of the captions, and of the regions and graphs if they are used.
    fingerprints: the settings and input hashes of each cache, and of any word vectors.
    notes: caveats to report with the scores.
    photos: each image's file, if the run reads pixels.
    index: the retrieval index, if the graphs were retrieved from captions.
    grounder: what made the graphs, if they are grounded.
    emptied: the splits left empty because the model had trained on all their images.
  """

  sources: Sources
  data_dir: Path
  issues: DataIssues
  fingerprints: dict[str, Fingerprint]
  splits: dict[str, list[StoredExample]] = dataclasses.field(default_factory=dict)
  stores: dict[str, Store] = dataclasses.field(default_factory=dict)
  notes: list[str] = dataclasses.field(default_factory=list)
  photos: dict[str, Path] = dataclasses.field(default_factory=dict)
  photo_hashes: dict[str, str] = dataclasses.field(default_factory=dict)
  parser: TrainedParser | None = None
  index: GraphIndex | None = None
  grounder: Grounder | None = None
  emptied: tuple[str, ...] = ()

  def fit_lexicon(self) -> Lexicon:
    """Builds the word and label vocabularies for a new run on these data."""
    parent = self.sources.parent
    return Lexicon.fit(
      self.splits, self.sources, model_in(parent).lexicon() if parent else None
    )


def prepare(
  sources: Sources,
  workdir: Workdir | None = None,
  files: Importer | None = None,
  plan: TrainingForecast | None = None,
) -> Prepared:
  """Prepares the data, rebuilding missing or stale caches. Cheap steps come first.

  If `workdir` holds a trained parser, it is reused.
  """
  files = files or Importer(sources)
  root, data_dir = files.root, files.data_dir
  data = Prepared(
    sources, data_dir, files.new_issues(), _word_vectors(sources, data_dir)
  )
  stores, notes = data.stores, data.notes
  kept = files.kept if files.kept and files.kept.is_whole else None
  if not kept:
    _check_can_prepare(sources, workdir, files)
  images, subset_fingerprints = files.subset()
  if sources.retrieves_graphs or sources.grounds_graphs:
    learned_graphs.check_can_learn(sources, workdir, images)
  trained = {i for i, image in images.items() if image["split"] == "train"}
  held_out = {i: image for i, image in files.images.items() if i not in trained}
  images = _take_stores(data, kept, images) if kept else _import(data, files, images)
  data.issues.log(data_dir)
  used = {i: path for i, path in data.photos.items() if i in images}
  data.photo_hashes.update(
    zip(used, digests.of_many([*used.values()], data_dir), strict=True)
  )
  notes += _notes_on_copies(images, data.photo_hashes)

  features = stores.get("regions")
  if root and sources.reads_photos:
    parser, parser_notes = load_parser.obtain_parser(sources, workdir, root, held_out)
    running = RunningParser.loaded(parser, sources, data_dir) if parser else None
    data.parser, perception = parser, Perception(sources, running, data_dir)
    if not kept:
      filled = filling.fill_stores(
        perception, data.photos, data_dir, files.origin, plan, features
      )
      outputs = {"regions": perception.regions, "graphs": perception.graphs}
      stores |= {name: filled[x] for name, x in outputs.items() if x and x in filled}
      if perception.graphs and perception.graphs.reads:
        features = filled[perception.graphs.reads]
      if isinstance(perception.graphs, GroundedGraphs):
        stores["graphs"], data.grounder = learned_graphs.fill_grounded(
          sources, workdir, files, images, perception.graphs, filled
        )
    notes += parser_notes + [x for source in perception.steps for x in source.notes()]
  if sources.retrieves_graphs and features is not None and not kept:
    stores["graphs"], data.index = learned_graphs.fill_retrieved(
      sources.graphs, workdir, files, images, features
    )
  for note in notes:
    _log.info("%s", note)
  data.fingerprints |= subset_fingerprints
  hosts.check_same(
    {name: x.key for name, x in data.fingerprints.items()}, "their files"
  )
  data.fingerprints |= {name: store.fingerprint for name, store in stores.items()}
  data.splits = _join(images, stores, sources)
  return data


def check_has_images(split: str, count: int) -> None:
  if not count:
    raise UserError(
      f"The {split} split has no images. Add images, or check the split files, or "
      "without those, data.val_fraction and data.test_fraction."
    )


def _check_can_prepare(
  sources: Sources, workdir: Workdir | None, files: Importer
) -> None:
  files.find_graphs()  # This and the next call raise if their files are missing.
  files.find_regions()
  parser = load_parser.check_has_parser(sources, workdir)
  if files.root is None and sources.reads_photos:
    raise UserError("Set data.root to the folder that holds the photographs.")
  for source in Perception(sources, RunningParser(parser) if parser else None).steps:
    source.check()


def _import(data: Prepared, files: Importer, images: Images) -> Images:
  """Imports the user's files, finds the photographs, and returns the usable images."""
  sources, stores, issues = data.sources, data.stores, data.issues
  given_graphs, given_regions = files.find_graphs(), files.find_regions()
  stores["captions"] = files.captions
  issues.add(files.captions.issues)
  if given_graphs:
    stores["graphs"] = files.graphs(given_graphs)
    if given_graphs.format in graph_files.WITHOUT_BOXES:
      data.notes.append(_NO_BOXES.format("graphs' objects"))
  images = _chosen(images, stores.get("graphs"), sources, issues)
  if files.root and sources.reads_photos:
    source = some(files.caption_files.captions)
    data.photos = photo_files.locate(files.root, images, source, issues, data.data_dir)
    if issues.skips:
      data.photos = photo_files.readable(data.photos, data.data_dir, issues)
    images = _only(images, data.photos, issues)
  if given_regions:
    stores["regions"] = files.regions(given_regions, images)
    issues.add(stores["regions"].issues)
    images = _only(images, set(stores["regions"].ids), issues)
    data.notes += [] if given_regions.has_boxes else [_NO_BOXES.format("regions")]
  return images


def _take_stores(data: Prepared, kept: Kept, images: Images) -> Images:
  """Adds an existing run's caches to `data`, and returns the images that they cover."""
  data.stores.update(kept.stores)
  data.photos.update(kept.photos)
  data.issues.add(kept.stores["captions"].issues)
  given_graphs = (
    kept.stores["graphs"] if data.sources.graphs.source == "files" else None
  )
  images = _chosen(images, given_graphs, data.sources, data.issues)
  for store in kept.stores.values():
    if store is not given_graphs:
      images = _only(images, set(store.ids), data.issues)
  return images


def _chosen(
  images: Images, given_graphs: Store | None, sources: Sources, issues: DataIssues
) -> Images:
  """Filters `images` according to `graphs.missing` and the limits of the splits."""
  most, missing = sources.data.most_images, sources.graphs.missing
  if given_graphs is None:
    return _select(images, most)
  issues.add(graph_issues := given_graphs.issues)
  bad = {record["image_id"] for record in graph_issues.skipped}
  images = {i: image for i, image in images.items() if i not in bad}
  if missing == "skip":
    images = _with_graphs(images, given_graphs, missing, issues)
  return _with_graphs(_select(images, most), given_graphs, missing, issues)


def _word_vectors(sources: Sources, data_dir: Path) -> dict[str, Fingerprint]:
  if not sources.uses_graphs or not sources.vectors.file:
    return {}
  if not (file := Path(sources.vectors.file)).is_file():
    raise UserError(f"vectors.file is {file}, which is not a file.")
  return {
    "vectors": Fingerprint({}, {"vectors.file": digests.joined([file], data_dir)})
  }


def _notes_on_copies(images: Images, hashes: dict[str, str]) -> list[str]:
  """Returns a warning if held-out photographs duplicate training photographs."""
  trained = {hashes[i] for i in hashes if images[i]["split"] == "train"}
  held_out = (i for i in hashes if images[i]["split"] != "train")
  if not (copies := [images[i]["file_name"] for i in held_out if hashes[i] in trained]):
    return []
  return [
    f"In the given splits, {len(copies):,} validation or test photographs are copies "
    f"of training photographs, which flatters the scores: {some(copies, 3)}."
  ]


def _only(images: Images, ids: Container[str], issues: DataIssues) -> Images:
  if kept := {i: image for i, image in images.items() if i in ids}:
    return kept
  raise issues.error("No image is left with everything that it needs.")


def _select(images: Images, most: Callable[[str], int | None]) -> Images:
  """Samples up to `most(split)` images of each. Raising a limit only adds images."""
  kept: set[str] = set()
  for split in SPLITS:
    ids = [image_id for image_id, image in images.items() if image["split"] == split]
    kept.update(sorted(ids, key=lambda i: hashed_fraction(i, "sample"))[: most(split)])
  return {image_id: image for image_id, image in images.items() if image_id in kept}


def _with_graphs(
  images: Images, store: Store, policy: str, issues: DataIssues
) -> Images:
  """Handles images without a graph by `policy`: "error", "skip" or "empty"."""
  present = set(store.ids)
  missing = [image_id for image_id in images if image_id not in present]
  if missing and policy == "error" and not issues.skips:
    raise UserError(
      f"{len(missing):,} of {len(images):,} images have no scene graph: "
      f"{some(missing)}. Set --config.graphs.missing=skip to leave them out of every "
      "split, or =empty to give them empty graphs."
    )
  for image_id in missing:
    if policy == "empty":
      issues.note("images without a graph: given an empty one", f"image {image_id}")
    else:
      issues.skip(f"Image {image_id} has no scene graph.", image_id)
  return images if policy == "empty" else _only(images, present, issues)


def _join(
  images: Images, stores: dict[str, Store], sources: Sources
) -> dict[str, list[StoredExample]]:
  """Builds each split's examples, applying the graph limits and `graphs.corrupt`."""
  records = stores["graphs"].read(list(images)) if "graphs" in stores else None
  region_ids = stores["regions"].ids if "regions" in stores else ()
  rows = {i: row for row, i in enumerate(region_ids)}
  limits, empty = sources.graphs.limits, Graph.empty()
  splits: dict[str, list[StoredExample]] = {split: [] for split in SPLITS}
  for i, image in images.items():
    texts = image["captions"], image["tokens"]
    example = StoredExample(i, *texts, None, rows.get(i), image["file_name"])
    splits[image["split"]].append(example)
  if records is None:
    return splits
  for examples in splits.values():
    stored = (records.get(example.image_id) for example in examples)
    true = [
      graphs.keep_best(graph_from_record(x), *limits) if x else empty for x in stored
    ]
    damaged = graphs.corrupt(true, sources.graphs.corrupt, sources.seed)
    for example, graph in zip(examples, damaged, strict=True):
      example.graph = graph
  return splits


def summarise(prepared: Prepared) -> Record:
  """Returns what `sgcap prepare` prints: counts, issues and a few examples."""
  sources = prepared.sources
  data_dir, longest = prepared.data_dir, sources.data.max_length
  counted = lexicon.count_words(prepared.splits, sources.data)
  words = language_model.tokens_of(sources, counted)
  regions = _region_counts(x, data_dir) if (x := prepared.stores.get("regions")) else []
  shown = sorted(
    prepared.splits["train"], key=lambda x: hashed_fraction(x.image_id, "example")
  )
  return {
    **{
      split: _counts(examples, regions, words, longest)
      for split, examples in prepared.splits.items()
    },
    "vocabulary": {
      "words": len(words.words),
      "min_count": sources.data.min_count,
      "max_length": longest,
    },
    "duplicate_photographs": _duplicates(prepared),
    **prepared.issues.report(data_dir),
    "examples": [_decoded(x, regions, words, sources) for x in shown[:_EXAMPLES]],
    "stores": {name: str(store.path) for name, store in prepared.stores.items()},
    "notes": prepared.notes,
  }


def export_graphs(prepared: Prepared, path: Path) -> None:
  """Writes the cached graphs as JSON lines, without overwriting a different file."""
  ids = [example.image_id for split in prepared.splits.values() for example in split]
  records = prepared.stores["graphs"].read(ids)
  lines = graph_lines.lines((i, graph_from_record(x)) for i, x in records.items())
  outputs.write(path, "".join(lines).encode())


def _region_counts(store: Store, data_dir: Path) -> list[int]:
  def count() -> list[int]:
    return [len(store[row]["boxes"]) for row in range(len(store))]

  return digests.remembered(data_dir, ["region counts", store.fingerprint.key], count)


def _counts(
  examples: Sequence[StoredExample], regions: list[int], words: Vocabulary, longest: int
) -> Record:
  texts = (text for x in examples for text in x.texts_for(words))
  captions = [words.encode(text.split()) for text in texts]
  graphs = [example.graph for example in examples if example.graph]
  unknown = sum(caption.count(UNK) for caption in captions)
  return {
    "images": len(examples),
    "captions": len(captions),
    "regions": sum(
      regions[x.regions_row] for x in examples if x.regions_row is not None
    ),
    "triples": sum(len(graph.predicates) for graph in graphs),
    "empty_graphs": sum(not graph.predicates for graph in graphs),
    "captions_cut_short": sum(len(caption) > longest for caption in captions),
    "unknown_word_rate": round(unknown / max(1, sum(map(len, captions))), 4),
  }


def _duplicates(prepared: Prepared) -> Record | None:
  """Counts the groups of byte-identical photographs.

  Returns None if the run reads no photographs.
  """
  if not (hashes := prepared.photo_hashes):
    return None
  copies = collections.defaultdict(list)
  for split, examples in prepared.splits.items():
    for example in examples:
      if example.image_id in hashes:
        copies[hashes[example.image_id]].append((example.file_name, split))
  sets = [dict(files) for files in copies.values() if len(files) > 1]
  leaking = [files for files in sets if len(set(files.values())) > 1]
  first = leaking + [files for files in sets if len(set(files.values())) == 1]
  return {
    "sets": len(sets),
    "across_splits": len(leaking),
    "first": first[:_DUPLICATES],
  }


def _decoded(
  example: StoredExample, regions: list[int], words: Vocabulary, sources: Sources
) -> Record:
  ids = words.encode(example.texts_for(words)[0].split())[: sources.data.max_length]
  shown: Record = {
    "image_id": example.image_id,
    "file_name": example.file_name,
    "caption": example.captions[0],
    "as_learned": words.decode(ids),
  }
  if example.regions_row is not None:
    shown["regions"] = regions[example.regions_row]
  if graph := example.graph:
    best = zip(graph.pairs[:_TRIPLES], graph.predicates, strict=False)
    shown["triples"] = [
      f"{graph.labels[s]}, {p}, {graph.labels[o]}" for (s, o), p in best
    ]
  return shown
