"""`Dataset`, which makes batches from examples in memory."""

import dataclasses
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgcap_jax import UserError, data, decoding, metrics, models, tokenizers

PAD, EOS, UNK = 0, 2, 3
ON_SOFA = data.Graph.from_relations(["dog", "sofa"], [(0, "on", 1)])


def example(captions="A dog.", regions=2, width=4, **fields):
  features = np.arange(regions * width).reshape(regions, width) + 0.1
  return data.Example(captions, features, **fields)


def test_nothing_is_cut_or_rounded_by_default():
  long = " ".join(["dog"] * 40)
  boxes = [[0, 0, 0.5, 1]] * 3
  examples = [example(["A dog.", long], 1), example("A cat!", 3, boxes=boxes)]
  dataset = data.Dataset([*examples, example([], 2, whole=[1e6] * 4)])
  batch = dataset.load([0, 1, 2])
  assert dataset.vocabulary.words == ("dog", "a", "cat")
  texts = dataset.vocabulary.decode(batch.captions)
  assert texts == [["a dog", long], ["a cat", ""], ["", ""]]
  assert batch.captions[0, 1].tolist() == [4] * 40 + [EOS]
  assert dataset.references() == [[[5, 4], [4] * 40], [[5, 6]], []]
  regions = batch.regions
  assert regions.mask.sum(axis=1).tolist() == [1, 3, 2]
  expected = np.arange(12).reshape(3, 4) + 0.1
  np.testing.assert_array_equal(regions.features[1], expected.astype(np.float32))
  assert not regions.features[0, 1:].any()
  assert regions.boxes[:2, 0].tolist() == [[0, 0, 1, 1], [0, 0, 0.5, 1]]
  np.testing.assert_allclose(regions.whole[1:], [[4.1, 5.1, 6.1, 7.1], [1e6] * 4], 1e-6)
  assert batch.graph is None


def test_limits_set_the_shapes_and_references_stay_whole():
  graph = data.Graph.from_relations(["sky", "dog", "sofa"], [("dog", "on", "sofa")])
  dataset = data.Dataset(
    [example("a b a c", 3, graph=graph)],
    min_count=2,
    max_length=3,
    max_regions=2,
    max_objects=2,
    max_relations=4,
    label_vectors=None,
  )
  batch = dataset.load(0)
  assert batch.captions.tolist() == [[[4, UNK, 4]]]
  assert dataset.references() == [[[4, UNK, 4, UNK]]]
  assert batch.regions.features.shape == (1, 2, 4)
  assert dataset.labels.decode(batch.graph.labels) == ["dog sofa"]
  assert batch.graph.relation_mask.tolist() == [[True, False, False, False]]


def test_objects_keep_their_order_and_relations_go_by_score():
  graph = data.Graph.from_relations([*"abc"], [(0, "x", 1), (2, "y", 1)])
  graph.relation_scores = np.array([0.1, 0.9])
  dataset = data.Dataset([example(graph=graph)], label_vectors=None)
  found = dataset.load(0).graph
  assert dataset.labels.decode(found.labels) == ["a b c"]
  assert dataset.labels.decode(found.predicates) == ["y x"]
  assert found.pairs.tolist() == [[[2, 1], [0, 1]]]


def test_a_pass_has_each_image_once():
  dataset = data.Dataset([example()] * 7)

  def order(**options):
    return [batch.index.tolist() for batch in dataset.batches(3, **options)]

  assert order() == [[0, 1, 2], [3, 4, 5], [6]]
  assert order(shuffle=True) == order(shuffle=True) != order(shuffle=True, seed=1)
  assert sorted(np.concatenate(order(shuffle=True))) == list(range(7))
  assert dataset.in_order(4)[1].index.tolist() == [4, 5, 6, 6]
  assert dataset.without_regions().shuffled(4, 0)[9].regions is None
  assert dataset.load([-1]).index.tolist() == [6]


def test_features_are_read_for_each_batch_and_not_kept():
  class Lazy:
    def __init__(self):
      self.read, self.regions = [], 2

    def __len__(self):
      return 3

    def __getitem__(self, position):
      assert type(position) is int
      self.read.append(position)
      return data.Example("a", np.full((self.regions, 4), position, np.float16))

  dataset = data.Dataset(lazy := Lazy())
  features = dataset.load(np.array([2, 0])).regions.features
  assert (features.dtype, features[:, 0, 0].tolist()) == (np.float16, [2, 0])
  assert lazy.read == [0, 1, 2, 2, 0]
  lazy.regions = 3
  with pytest.raises(UserError, match=r"examples\[1\] has changed.*max_regions"):
    dataset.load(1)


def test_validation_has_the_training_words_and_shapes_or_longer_ones():
  train = data.Dataset([example(["a dog runs"] * 2, 3, graph=ON_SOFA)], label_vectors=4)
  val = train.with_examples([example("a cat", 1, graph=data.Graph.empty())])
  assert jax.tree.map(np.shape, val.load(0)) == jax.tree.map(np.shape, train.load(0))
  assert val.load(0).captions[0].tolist() == [[4, UNK, EOS, PAD], [PAD] * 4]
  assert val.label_vectors is train.label_vectors
  longer = train.with_examples([example("a a a a a", 5, graph=ON_SOFA)]).load(0)
  assert (longer.captions.shape, longer.regions.mask.sum()) == ((1, 2, 6), 5)
  assert train.load(0).regions.mask.shape == (1, 3)
  with pytest.raises(UserError, match=r"5 wide.* 4 wide"):
    train.with_examples([example(width=5, graph=ON_SOFA)])


def test_label_vectors_come_from_a_file_or_a_table(tmp_path):
  (file := tmp_path / "glove.txt").write_text("dog 1 2\nsofa 3 4\non 5 6\n")
  dataset = data.Dataset([example(graph=ON_SOFA)], label_vectors=file)
  again = data.Dataset(
    dataset.examples, labels=dataset.labels, label_vectors=dataset.label_vectors
  )
  for graph in (dataset.load(0).graph, again.load(0).graph):
    assert graph.label_vectors.tolist() == [[[1, 2], [3, 4]]]
    assert graph.predicate_vectors.tolist() == [[[5, 6]]]


def test_a_default_dataset_feeds_a_captioner_and_cider():
  dataset = data.Dataset([example(x, graph=ON_SOFA) for x in ("a b c d", "e f g h")])
  model = models.HierarchicalCaptioner(len(dataset.vocabulary))

  def encode(batch):
    one = jax.tree.map(lambda x: x[0], batch)
    variables = model.init(
      jax.random.key(0), one.regions, one.graph, one.captions[0, 0]
    )
    decoder = decoding.Decoder(model, variables["params"])
    return decoder.encode(batch.regions, batch.graph).state

  batch = dataset.load([0, 1])
  assert jax.tree.leaves(jax.eval_shape(encode, batch))[0].shape[0] == 2
  cider = metrics.CiderD.from_references(dataset.references())
  np.testing.assert_allclose(
    jax.jit(cider.__call__)(batch.captions, batch.index), 10, 1e-5
  )


@pytest.mark.parametrize(
  ("make", "message"),
  [
    (lambda: data.Example([["a", "dog"]]), "list of strings"),
    (lambda: data.Example(None), "list of strings"),
    (lambda: data.Example("a", np.ones(4)), r"shape \[4\], and not \[regions, width\]"),
    (lambda: data.Example("a", [[1, 2], [3]]), "array of numbers"),
    (lambda: data.Example("a", [[np.nan]]), "NaN"),
    (lambda: data.Example("a", whole=np.ones(4)), "go with features"),
    (lambda: example(regions=0), "empty"),
    (lambda: example(whole=np.ones(3)), r"whole .* not \[4\]"),
    (lambda: example(boxes=[[0, 0, 1, 1]]), r"not \[2, 4\]"),
    (lambda: example(boxes=[[0, 0, 640, 480]] * 2), "Divide pixels"),
    (lambda: example(boxes=[[0.5, 0.5, 0.1, 0.1]] * 2), "left, top, right"),
    (lambda: example(graph=[("dog", "on", "sofa")]), "from_relations"),
    (lambda: data.Graph.from_relations("dog"), "list of strings"),
    (lambda: data.Graph.from_relations(["a"], [(0, "on", -1)]), "names -1"),
    (lambda: data.Graph.from_relations(["a", "a"], [("a", "on", 1)]), "exactly one"),
    (lambda: data.Graph.from_relations(["a", "b"], (0, "on", 1)), "no relation"),
    (lambda: data.Dataset([]), "empty"),
    (lambda: data.Dataset(example() for _ in "ab"), "generator"),
    (lambda: data.Dataset([{"captions": ["a"]}]), r"examples\[0\] is a dict"),
    (lambda: data.Dataset([example("...")]), "without a word"),
    (lambda: data.Dataset([example([])]), "vocabulary="),
    (lambda: data.Dataset([example(), example(width=5)]), r"\[1\].*5 wide.*4 wide"),
    (lambda: data.Dataset([example(), data.Example("a")]), "features are none"),
    (lambda: data.Dataset([example(graph=ON_SOFA), example()]), "no graph"),
    (lambda: data.Dataset([example()], min_count=2), "Lower min_count"),
    (lambda: data.Dataset([example()], max_length=0), "max_length is 0"),
    (lambda: data.Dataset([example()], vocabulary=["a"]), "instance of Vocabulary"),
    (lambda: data.Dataset([example(graph=ON_SOFA)], label_vectors=[[1]]), r"not \[7,"),
    (lambda: data.Dataset([example()]).batches(0), "batch_size is 0"),
    (lambda: data.Dataset([example()]).load([1]), "has 1 images"),
    (
      lambda: data.Dataset(
        [example(graph=dataclasses.replace(ON_SOFA, pairs=[[0, 2]]))]
      ),
      "positions among its 2 objects",
    ),
    (lambda: data.Vocabulary(["a"]).decode([5]), "5 is no id"),
    (lambda: data.Vocabulary(["a"]).decode([0.5]), "integers"),
  ],
)
def test_a_mistake_is_named(make, message):
  with pytest.raises(UserError, match=message):
    make()


def test_a_vocabulary_splits_and_joins_by_its_tokeniser():
  words = ["狗", "跑", "dog", "'s"]
  vocabulary = data.Vocabulary(words)
  assert vocabulary.encode("狗跑。") == vocabulary.encode(["狗", "跑"]) == [4, 5]
  assert vocabulary.decode(jnp.array([[4, 5, EOS], [6, 7, PAD]])) == ["狗跑", "dog's"]
  assert vocabulary.decode([6, 7], " ".join) == "dog 's"
  assert data.Vocabulary(words, tokenizers.PtbTokenizer()).decode([6, 7]) == "dog 's"


def test_batches_need_neither_the_stores_libraries_nor_the_trainer():
  code = """
    import sys
    from sgcap_jax._text import word_vectors
    from sgcap_jax.data import Dataset, Example, Graph, Vocabulary, random_batch
    from sgcap_jax.data._graphs import graphs
    from sgcap_jax.data._images import photos
    from sgcap_jax.data._store import digests

    heavy = "tensorflow_datasets", "gensim", "openpyxl", "h5py", "sgcap_jax.training"
    sys.exit(" ".join(sys.modules.keys() & heavy) or None)
  """
  subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)
