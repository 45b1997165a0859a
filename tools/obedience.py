"""Measures how well a run's captions obey an edited graph, and prints one JSON object.

  python tools/obedience.py --workdir=DIR [--split=val] [--examples=N]

Each image's graph is edited in three ways, and given back through `graph=`. The main
triple is the graph's best, and the main object is its subject. `docs/results.md`
describes the figures.
"""

import argparse
import collections
import dataclasses
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import lemminflect
import numpy as np
from PIL import Image
from steering import place_of, words_of

import sgcap_jax
from sgcap_jax import UserError, data, experiment, inference, metrics

_COLOURS = ("red", "blue", "green", "yellow", "black", "white", "brown", "orange")
_COMMONEST = 60  # A new object is one of so many commonest subjects of main triples.


class Edit(NamedTuple):
  graph: data.Graph
  change: str
  is_obeyed: Callable[[str], bool]  # given a caption


class Editor:
  """Edits graphs at random, with the labels of the training images' graphs."""

  def __init__(self, graphs: Sequence[data.Graph]) -> None:
    self._rng = random.Random(0)
    subjects = collections.Counter(x.triples()[0][0] for x in graphs if x.predicates)
    self._subjects = [label for label, _ in subjects.most_common(_COMMONEST)]
    self._predicates: dict[str, set[str]] = collections.defaultdict(set)
    for subject, predicate, _ in (triple for x in graphs for triple in x.triples()):
      self._predicates[subject].add(predicate)

  def new_object(self, graph: data.Graph) -> Edit | None:
    """Gives a label that the graph lacks to every object with the main one's label."""
    old, said = graph.triples()[0][0], set(" ".join(graph.labels).split())
    if not (others := [x for x in self._subjects if said.isdisjoint(x.split())]):
      return None
    new = self._rng.choice(others)
    labels = [new if label == old else label for label in graph.labels]
    return Edit(
      dataclasses.replace(graph, labels=labels),
      f"{old} -> {new}",
      lambda text: place_of(new, text) is not None and place_of(old, text) is None,
    )

  def new_colour(self, graph: data.Graph) -> Edit | None:
    """Gives the main object another colour, whether or not it had one."""
    main, attributes = graph.pairs[0, 0], list(graph.attributes)
    new = self._rng.choice([x for x in _COLOURS if x not in attributes[main]])
    attributes[main] = [new, *(x for x in attributes[main] if x not in _COLOURS)]
    change = f"{graph.labels[main]} -> {new} {graph.labels[main]}"
    edited = dataclasses.replace(graph, attributes=attributes)
    return Edit(edited, change, lambda text: new in words_of(text))

  def new_predicate(self, graph: data.Graph) -> Edit | None:
    """Gives the main triple another predicate that its subject has had."""
    subject, old, target = graph.triples()[0]
    others = sorted(x for x in self._predicates[subject] if not says(x, old))
    if not others:
      return None
    new = self._rng.choice(others)
    edited = dataclasses.replace(graph, predicates=[new, *graph.predicates[1:]])
    return Edit(edited, f"{subject}, {old} -> {new}, {target}", lambda x: says(new, x))


def says(predicate: str, text: str) -> bool:
  """Tells whether a text has a predicate's words in a row, in any inflection."""

  def forms(word: str) -> set[str]:
    return {word, *lemminflect.getAllLemmas(word).get("VERB", ())}

  wanted, words = predicate.split(), [forms(word) for word in words_of(text)]
  return any(
    all(x in y for x, y in zip(wanted, words[start:], strict=False))
    for start in range(len(words) - len(wanted) + 1)
  )


def perceived(
  run: experiment.Run, split: str, captioner: inference.PhotoCaptioner
) -> Iterator[inference.Perceived]:
  """Yields a split's stored regions and graphs, which spares the vision networks."""
  blank, images = captioner.perceive(Image.new("RGB", (224, 224))), run.dataset(split)
  for position, example in enumerate(images.examples):
    assert example.graph is not None
    record = None
    if regions := images.load_regions(np.array([position])):
      features, boxes = (
        x[0][regions.mask[0]] for x in (regions.features, regions.boxes)
      )
      record = {"features": features, "boxes": boxes, "whole": regions.whole[0]}
    yield dataclasses.replace(blank, graph=example.graph, regions=record)


def measure(run: experiment.Run, split: str, examples: int) -> dict[str, object]:
  captioner = inference.load(run.workdir)
  photos = list(perceived(run, split, captioner))
  editor = Editor([x.graph for x in run.dataset("train").examples if x.graph])
  references = {i: x.captions for i, x in enumerate(run.dataset(split).examples)}

  def cider(graphs: Iterable[data.Graph | None]) -> float:
    pairs = zip(photos, graphs, strict=True)
    captions = {
      i: captioner(x, graph=graph).caption for i, (x, graph) in enumerate(pairs)
    }
    return metrics.score_captions(captions, references, "CIDEr")["CIDEr"]

  figures: dict[str, object] = {
    "images": len(photos),
    "plain_CIDEr": cider(None for _ in photos),
    "given_back_CIDEr": cider(x.graph for x in photos),
    "last_object_removed_CIDEr": cider(_without_last(x.graph) for x in photos),
  }
  for make in (editor.new_object, editor.new_colour, editor.new_predicate):
    edits = [
      (x, edit) for x in photos if x.graph.predicates and (edit := make(x.graph))
    ]
    written = [(edit, captioner(x, graph=edit.graph).caption) for x, edit in edits]
    obeyed = metrics.estimate([edit.is_obeyed(text) for edit, text in written] or [0])
    figures[make.__name__] = {
      "edits": len(edits),
      "obeyed": obeyed.mean if written else None,
      "interval": obeyed.interval,
      "examples": [f"{edit.change}: {text}" for edit, text in written[:examples]],
    }
  return figures


def _without_last(graph: data.Graph) -> data.Graph:
  """Removes the least sure object, which is about the smallest edit that there is."""
  count = max(len(graph.labels) - 1, 0)
  kept = graph.pairs.max(axis=1) < count
  return data.Graph(
    graph.labels[:count],
    graph.boxes[:count],
    graph.object_scores[:count],
    graph.pairs[kept],
    [predicate for predicate, x in zip(graph.predicates, kept, strict=True) if x],
    graph.relation_scores[kept],
    graph.attributes[:count],
  )


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("--workdir", required=True)
  parser.add_argument("--split", default="val")
  parser.add_argument(
    "--examples", type=int, default=3, help="captions to show of each edit"
  )
  arguments = parser.parse_args(argv)
  sgcap_jax.tune_process()
  try:
    run = experiment.open(arguments.workdir)
    if not isinstance(run, experiment.Run) or run.config.graphs.source == "none":
      raise UserError(f"{arguments.workdir} holds no captioner that reads graphs.")
    print(json.dumps(measure(run, arguments.split, arguments.examples), indent=1))
  except UserError as error:
    raise SystemExit(str(error)) from error


if __name__ == "__main__":
  main()
