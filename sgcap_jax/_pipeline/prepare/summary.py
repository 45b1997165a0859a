"""Summarises prepared data, and exports their graphs."""

import collections
from collections.abc import Sequence

from etils.epath import Path

from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs import lexicon, outputs
from sgcap_jax._text.vocabulary import UNK, Vocabulary
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._captions.splits import hashed_fraction
from sgcap_jax.data._graphs.formats import graph_lines
from sgcap_jax.data._records import Record, graph_from_record
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.store import Store

_EXAMPLES, _TRIPLES, _DUPLICATES = 3, 5, 10


def summarise(prepared: Prepared, sources: Sources) -> Record:
  data_dir, longest = prepared.data_dir, sources.data.max_length
  words = lexicon.count_words(prepared.splits, sources.data)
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
  """Writes the prepared images' graphs as stored, and never over another file."""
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
  captions = [words.encode(text.split()) for x in examples for text in x.tokens]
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
  """Counts the sets of photographs with the same bytes, if photographs are read."""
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
  ids = words.encode(example.tokens[0].split())[: sources.data.max_length]
  shown: Record = {
    "image_id": example.image_id,
    "file_name": example.file_name,
    "caption": example.captions[0],
    "as_learned": words.decode(ids, sources.tokenizer().join),
  }
  if example.regions_row is not None:
    shown["regions"] = regions[example.regions_row]
  if graph := example.graph:
    best = zip(graph.pairs[:_TRIPLES], graph.predicates, strict=False)
    shown["triples"] = [
      f"{graph.labels[s]}, {p}, {graph.labels[o]}" for (s, o), p in best
    ]
  return shown
