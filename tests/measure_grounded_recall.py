"""Measures the SGGen recall of a parser that learned from captions alone.

  python tests/measure_grounded_recall.py WORKDIR GRAPHS

WORKDIR is a captioner with grounded graphs, and GRAPHS a folder of annotated
photographs. The detector is queried for the annotations' labels, at its own size. Its
boxes are related by the run's parser, and by counts of the triples in the run's
training captions. Neither sees an annotated relation. Both say "have" for the captions'
"with", as Visual Genome does, and the parser reads a label that it lacks as the nearest
noun that it has. This script uses private names, so it is not among the tools.
"""

import collections
import json
import sys
from pathlib import Path

import jax
import numpy as np

from sgcap_jax import _boxes, experiment, vision
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.parsing.corpus import Corpus
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.grounder import fold_shares
from sgcap_jax._text import english
from sgcap_jax.data._graphs import retrieval, weak_labels
from sgcap_jax.data._records import SPLITS
from sgcap_jax.metrics import _recall
from sgcap_jax.structs import Parse
from sgcap_jax.tasks import _grounding
from sgcap_jax.tasks._parsing import Objects, all_pairs
from sgcap_jax.tasks._predicates import Predicates

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from parser_folds import summary

OBJECTS = 32


def counted_rates(captions, classes, predicates):
  """[C, C, P]: of the images with both nouns, the share whose captions relate them."""
  labels = collections.defaultdict(list)
  for number, name in enumerate(classes):
    labels[english.as_label(name)].append(number)
  triples = np.zeros((len(classes), len(classes), len(predicates)), np.float32)
  together = np.zeros((len(classes), len(classes), 1), np.float32)
  for stated in map(weak_labels.stated, captions):
    named = [i for x in stated if len(x) == 1 for i in labels[x[0]]]
    together[np.ix_(named, named)] += 1
    for subject, predicate, target in (x for x in stated if len(x) == 3):
      places = [i for i, name in enumerate(predicates) if name == predicate]
      triples[np.ix_(labels[subject], labels[target], places)] += 1
  return (triples + triples.sum((0, 1)) / together.sum()) / (together + 1)


def main(workdir, root, settings=()):
  run, grounder = experiment.open(workdir), model_in(workdir).grounder()
  config = experiment.load_config(
    "parser.py:detector", {"data.root": root, **dict(settings)}
  )
  corpus = Corpus(ParserSettings.read(config))
  classes, predicates = corpus.vocabulary
  predicates = [retrieval.in_base_form(x) for x in predicates]
  queries = vision.owl_queries([f"a photo of a {name}" for name in classes])
  nouns = weak_labels.positions(grounder.nouns)
  nearest = (queries @ grounder.tables.queries.T).argmax(axis=1)
  noun_ids = 1 + np.array(
    [nouns.get(english.as_label(x), y) for x, y in zip(classes, nearest, strict=True)]
  )
  translated = ["have" if x == "with" else x for x in grounder.predicates]
  as_annotated = np.equal.outer(translated, predicates).astype(np.float32)
  rules = Predicates(grounder.predicates)
  captions = [example.captions for example in run.dataset("train").examples]
  rates = counted_rates(captions, classes, grounder.predicates) @ as_annotated
  parsing = _grounding.relation_parsing(len(nouns), len(grounder.predicates))

  @jax.jit
  def recalls(rows, truth, noun_ids, rates):
    boxes = vision.OwlBoxes(rows[:, :4], rows[:, 6:], rows[:, 4], rows[:, 5])
    logits = boxes.logits(queries)
    kept, mask = _boxes.nms(boxes.boxes, logits.max(1), 0.7, OBJECTS)
    labels, scores = logits[kept].argmax(1), jax.nn.sigmoid(logits[kept].max(1))
    objects = Objects(boxes.boxes[kept], labels + 1, scores, mask)
    embeddings = _grounding.standardised_embeddings(
      grounder.tables, boxes.embeddings[kept]
    )
    found = _grounding.Found(
      objects._replace(labels=noun_ids[labels]), embeddings, None
    )
    parsed = _grounding.relate(
      parsing, grounder.params["relations"], found, fold_shares(None)
    )
    pairs, _ = all_pairs(mask)
    related = 1 - parsed[:, :1]
    chances = rules.chances(parsed[:, 1:] / related, *objects.boxes[pairs.T])
    chosen, chances = rules.choose(chances * as_annotated.any(axis=1))
    parsed = jax.numpy.asarray(as_annotated)[chosen] * chances[:, None] * related
    touch = _boxes.intersection(*objects.boxes[pairs.T]) > 0
    counted = rates[*labels[pairs.T]] * (touch + 1e-3)[:, None]

    def recall(probabilities):
      none = jax.nn.relu(1 - probabilities.sum(1, keepdims=True))
      parse = Parse(jax.numpy.log(jax.numpy.hstack([none, probabilities]) + 1e-12))
      is_hit = _recall.ranks(truth, parsing.rank(objects, parse, 50).graph) < 50
      return is_hit.sum() / truth.relation_mask.sum()

    return {"parser": recall(parsed), "counting": recall(counted)}

  by_kind = collections.defaultdict(dict)
  for split in SPLITS:
    for number, batch in enumerate(corpus.inputs(split).batches(1)):
      truth = jax.tree.map(lambda x: x[0], batch.graph)
      for kind, value in recalls(batch.features[0, 0], truth, noun_ids, rates).items():
        by_kind[kind][split, number] = {"SGGen/R@50": float(value)}
  print(json.dumps(summary(by_kind), indent=1))


if __name__ == "__main__":
  main(*sys.argv[1:])
