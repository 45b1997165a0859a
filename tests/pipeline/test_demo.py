"""The demo's captions come from its relations."""

import random
import re

import pytest
import runs

from sgcap_jax.data._datasets import scenes

CONVERSE = {"above": "below", "left of": "right of", "inside": "around"}
CONVERSE |= {b: a for a, b in CONVERSE.items()}
TRIPLE = re.compile(
  r"(?:there is |a picture of )?(?:a|the) (\w+ \w+) (?:is )?(.+) (?:a|the) (\w+ \w+)"
)


def is_true(caption, scene):
  facts = [(scene.labels[s], p, scene.labels[o]) for s, p, o in scene.relations]
  facts += [(o, CONVERSE[p], s) for s, p, o in facts]
  match = TRIPLE.fullmatch(caption.lower().rstrip("."))
  return match is not None and match.groups() in facts


def share_true(file):
  results = runs.read(file)
  true = [is_true(r["caption"], scenes.invent(0, r["image_id"])) for r in results]
  return sum(true) / len(true)


def test_the_references_and_relations_are_true_of_the_boxes():
  holds = {
    "above": lambda a, b: a[3] <= b[1],
    "left of": lambda a, b: a[2] <= b[0],
    "inside": lambda a, b: a[0] > b[0] and a[1] > b[1] and a[2] < b[2] and a[3] < b[3],
  }
  for scene in (scenes.invent(0, image_id) for image_id in range(200)):
    assert len(set(scene.captions)) == 5
    assert all(is_true(caption, scene) for caption in scene.captions)
    for s, predicate, o in scene.relations:
      a, b = scene.boxes[s], scene.boxes[o]
      assert (
        holds[predicate](a, b)
        if predicate in holds
        else holds[CONVERSE[predicate]](b, a)
      )


@pytest.mark.usefixtures("lengthy")
@runs.exhaustive
def test_a_graph_only_model_needs_the_true_relations(
  sgcap, tmp_path, no_java, optimized
):
  workdir, data = tmp_path / "run", tmp_path / "data"
  flags = f"--workdir={workdir}", f"--config.data.dir={data}"
  sgcap(
    "--config=configs/demo.py:graph", *flags, "--config.train.self_critical.epochs=0"
  )
  assert sgcap.out.count("caption:") == 4
  assert sgcap.out.count("reference:") == 20
  intact = share_true(workdir / "results" / "test" / "captions.json")

  # Objects and predicates stay; the two ends of each relation are drawn anew.
  (file,) = data.rglob("scene_graphs.json")
  graphs, rng = runs.read(file), random.Random(0)
  for graph in graphs:
    ends = iter(rng.sample(range(4), 4))
    for relation in graph["relationships"]:
      relation.update(subject_id=next(ends), object_id=next(ends))
  scrambled_file = runs.write(file.with_name("scrambled.json"), graphs)
  sgcap("evaluate", *flags, f"--config.graphs.files={scrambled_file}")
  scrambled = share_true(*workdir.glob("results/test-*/captions.json"))
  print(f"True captions: {intact:.3f} intact, {scrambled:.3f} scrambled.")
  assert intact >= 0.9
  assert scrambled < 0.4
