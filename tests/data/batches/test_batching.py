"""From examples to fixed shapes."""

import numpy as np

from sgcap_jax._text.vocabulary import EOS, PAD, UNK, Vocabulary
from sgcap_jax.data._batches.batching import Batches, GraphBatches, StoredExample
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._records import AnnotatedImage, Graph

WORDS = Vocabulary("abc")


def batches(captions):
  examples = [StoredExample(str(i), c, c, None, None) for i, c in enumerate(captions)]
  limits = dict(max_length=3, max_objects=1, max_relations=1)
  return Batches(examples, None, words=WORDS, labels=WORDS, **limits)


def test_a_caption_ends_in_eos_unless_it_is_cut_short():
  found = batches([["a", "b z"], ["c c c c"]]).load(np.arange(2)).captions
  assert found.tolist() == [[[4, EOS, PAD], [5, UNK, EOS]], [[6, 6, 6], [PAD] * 3]]


def test_the_extra_captions_of_a_rare_image_take_turns():
  data = batches([["a", "b", "c"]] + [["a", "b"]] * 200)
  epochs = [data.load(np.array([0]), epoch).captions[0] for epoch in range(3)]
  assert [[*map(WORDS.decode, e)] for e in epochs] == [[*"ab"], [*"ca"], [*"bc"]]


def test_each_epoch_is_a_new_order_of_all_images_set_by_seed_and_step():
  def order(seed, start=0):
    steps = batches([["a"]] * 10).shuffled(4, seed)[start:5]
    return np.concatenate([steps[i].index for i in range(len(steps))]).tolist()

  assert sorted(order(1)[:10]) == sorted(order(1)[10:]) == list(range(10))
  assert order(1)[:10] != order(1)[10:]
  assert order(1, start=3) == order(1)[12:] != order(2)[12:]


def test_cutting_a_graph_keeps_related_and_large_objects_and_their_relations():
  sizes = {"cup": 0.1, "sky": 1.0, "man": 0.5, "hat": 0.2, "dust": 0.01}
  boxes = [(0, 0, size, size) for size in sizes.values()]
  graph = Graph.certain([*sizes], boxes, [(2, "holds", 0), (3, "on", 2)])

  def cut(*limits):
    kept = graphs.keep_best(graph, *limits)
    relations = zip(kept.pairs, kept.predicates, strict=True)
    assert (
      kept.boxes[:, 2].tolist() == np.float32([*map(sizes.get, kept.labels)]).tolist()
    )
    return kept.labels, [
      f"{kept.labels[s]} {p} {kept.labels[o]}" for (s, o), p in relations
    ]

  assert cut(4, 9) == (["man", "hat", "cup", "sky"], ["hat on man", "man holds cup"])
  assert cut(2, 9) == (["man", "hat"], ["hat on man"])
  assert cut(3, 1) == (["man", "hat", "cup"], ["hat on man"])


def annotated(scores, unstated_weight=1.0):
  """An image of three objects, whose first pair has two relations."""
  graph = Graph.from_relations([*"abc"], [(0, "on", 1), (0, "by", 1), (2, "on", 0)])
  graph.relation_scores[:] = scores
  return AnnotatedImage("1", "1", graph, unstated_weight=unstated_weight)


def pair_weights(images, *index):
  batches = GraphBatches(images, [*"abc"], ["on", "by"], None, 0)
  return batches.load(np.array(index)).pair_weights


def test_a_pair_weighs_its_best_relations_score_or_else_the_unstated_weight():
  weights = pair_weights([annotated(1), annotated([0.5, 0.125, 0.0625], 0.25)], 1, 0)
  assert weights.dtype == np.float32
  assert weights[0].tolist() == [[0.25, 0.5, 0.25], [0.25] * 3, [0.0625, 0.25, 0.25]]
  assert weights[1].tolist() == [[1] * 3] * 3


def test_batches_lack_weights_only_if_all_of_their_splits_are_1():
  assert pair_weights([annotated(1)] * 2, 0) is None
  for weak in (annotated([1, 1, 0.5]), annotated(1, unstated_weight=0)):
    assert pair_weights([annotated(1), weak], 0).tolist() == [[[1] * 3] * 3]
