"""CHAIR, and the precision and recall of graphs' tuples."""

import pytest
import runs

from sgcap_jax import UserError, data, metrics
from sgcap_jax._pipeline.captioning import evaluate
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.metrics import _chair


@pytest.mark.parametrize(
  ("caption", "classes"),
  [
    ("Two women eat hot dogs.", ["person", "hot dog"]),
    ("a baby elephant and a baby", ["elephant", "person"]),
    ("buses by the train tracks", ["bus"]),
    ("teddy bears, knives and wine glasses", ["teddy bear", "knife", "wine glass"]),
    ("a dog's frisbees", ["dog", "frisbee"]),
  ],
)
def test_the_classes_that_a_caption_names(caption, classes):
  assert _chair.classes_named(caption) == classes


def test_chair_counts_captions_and_mentions():
  results = {1: "a man and a dog and a puppy", 2: "a cat on a sofa", 3: "the sky"}
  references = {1: "a person", 2: ["a kitten", "an animal"], 3: "a kite"}
  found = metrics.chair(results, references, {1: [], 2: ["couch"], 3: []})
  assert found == {"CHAIRs": 1 / 3, "CHAIRi": 2 / 5}
  with pytest.raises(UserError, match="no entry for images 3"):
    metrics.chair(results, references, {1: [], 2: []})


def stored(name, caption, graph=None):
  return StoredExample(name, [caption], [caption], graph, None, name)


def test_a_run_has_chair_where_cocos_instances_cover_its_images(real_data):
  root = real_data / "specimens/coco2017"
  content = runs.read(root / "annotations/instances_val2017.json")
  examples = [stored(x["file_name"], "it is there") for x in content["images"]]
  people = {x["image_id"] for x in content["annotations"] if x["category_id"] == 1}
  captions = {x.image_id: "a man" for x in examples}
  share = pytest.approx(1 - len(people) / len(examples))
  assert 0 < len(people) < len(examples)
  assert evaluate._grounding_scores(examples, captions, root) == dict(
    CHAIRs=share, CHAIRi=share
  )
  assert (
    evaluate._grounding_scores([*examples, stored("new.jpg", "it is")], captions, root)
    == {}
  )


def test_a_graphs_tuples_are_matched_in_their_base_forms():
  relations = [("dogs", "sitting on", "sofa"), ("lamp", "near", "sofa")]
  graph = data.Graph.from_relations(["dogs", "sofa", "lamp"], relations)
  example = stored("a", "a dog sits on a sofa in a room with a door", graph)
  assert evaluate._grounding_scores([example], {}, None)["graph_tuples"] == {
    "objects": {"precision": 2 / 3, "recall": 2 / 4},
    "triples": {"precision": 1 / 2, "recall": 1 / 3},
  }
