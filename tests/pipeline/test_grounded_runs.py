"""Runs whose graphs are grounded, and that obey edited ones. OWL-ViT is a tiny one."""

import json
import shutil

import numpy as np
import obedience
import own_photos
import pytest
import runs

from sgcap_jax import UserError, experiment, inference
from sgcap_jax._pipeline.photos import edits
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.sources.owl_boxes import OwlPass
from sgcap_jax.data import Graph, Vocabulary

OWL = "google/owlvit-base-patch32"
DETR = "facebook/detr-resnet-50"


@pytest.fixture(scope="module", autouse=True)
def _few_steps():
  with runs.brief_grounder():
    yield


def test_graphs_have_boxes_and_captions_are_tied_to_them(grounded):
  assert runs.read(grounded.workdir / "config.json")["graphs"]["source"] == "grounded"
  graph = {
    "objects": [
      {"label": "disc", "attributes": ["blue"], "box": [3, 3, 44, 44]},
      {"label": "table", "box": [0, 30, 48, 48]},
    ]
  }
  described = grounded.captioner(grounded.green, graph=graph)
  assert described.grounding == [
    {"words": "a blue disc", "object": 0},
    {"words": "a table", "object": 1},
  ]
  drawing = inference.draw_svg(grounded.green, described)
  assert 'fill="#1864ab"' in next(
    x for x in drawing.splitlines() if ">A blue disc<" in x
  )
  objects = grounded.captioner(grounded.green).objects
  assert objects and {x["label"] for x in objects} <= {"disc", "table"}
  assert all(0 <= side <= 48 for x in objects for side in x["box"])


def test_an_edit_wins_against_the_pixels_and_no_edit_changes_nothing(grounded):
  seen = grounded.captioner.perceive(grounded.green)
  plain = grounded.captioner(seen, count=2)
  assert plain.caption == "a green disc lies on a table"
  given_back = grounded.captioner(seen, graph=plain, count=2).captions  # It is rounded.
  assert [x["log_prob"] for x in given_back] == pytest.approx(
    [x["log_prob"] for x in plain.captions], abs=0.02
  )
  for colour in ("blue", "yellow"):
    graph = {
      "objects": [{"label": "disc", "attributes": [colour], "box": [0, 0, 9, 9]}]
    }
    assert (
      grounded.captioner(seen, graph=graph).caption
      == f"a {colour} disc lies on a table"
    )
  assert grounded.captioner(seen, graph={"objects": []}).caption == plain.caption
  with pytest.raises(UserError, match="'zebra', which this run does not know"):
    grounded.captioner(seen, graph={"objects": ["zebra"]})


def test_the_command_takes_back_what_parse_printed(grounded, sgcap, tmp_path):
  workdir, other = (
    f"--workdir={grounded.workdir}",
    grounded.green.with_name("shot2.png"),
  )
  line = sgcap("parse", workdir, grounded.green)
  blue = {**line, "objects": [{"label": "disc", "attributes": ["blue"]}], "triples": []}
  unknown = {**blue, "objects": ["zebra"]}
  text = f"{json.dumps(line)}\r\n{json.dumps(blue, indent=1)}\n\n{json.dumps(unknown)}"
  (file := tmp_path / "graphs.jsonl").write_text(text, "utf-8-sig")

  def printed(*paths):
    sgcap("caption", workdir, f"--graphs={file}", *paths, fails=True)
    lines = map(json.loads, sgcap.out.splitlines())
    return [x.get("caption", "").split()[1:2] or x["error"] for x in lines]

  green, edited, error = printed()
  assert (green, edited) == (
    ["green"],
    ["blue"],
  ) and "line 15: graph has 'zebra'" in error
  assert "has no graph of this photograph" in printed(other, grounded.green)[0]
  file.write_text(text[:-5])
  assert "line 15 is not JSON" in sgcap(
    "caption", workdir, f"--graphs={file}", fails=True
  )


def test_training_hides_the_regions_of_a_share_of_the_images_under_a_focus(grounded):
  run = experiment.open(grounded.workdir)
  train = run.dataset("train")
  batches = [train.load(np.arange(len(train)), epoch) for epoch in range(40)]
  assert np.mean([x.graph_only for x in batches]) == pytest.approx(0.4, abs=0.05)
  for batch in batches:
    has_focus = batch.focus[batch.graph_only].any(axis=(2, 3, 4))
    np.testing.assert_array_equal(has_focus, batch.captions[batch.graph_only].any(-1))
  batch = next(x for x in batches if x.graph_only.any())
  regions, _ = run.captioning.inputs(batch)
  np.testing.assert_array_equal(regions.features.any(axis=(1, 2)), ~batch.graph_only)
  assert run.dataset("val").load(np.arange(1)).graph_only is None


def graphs_and_grounder(root, settings):
  prepared = experiment.prepare("custom.py", settings | {"data.root": root})
  prepared.export_graphs(file := root.with_suffix(".jsonl"))
  grounders = sorted((settings["data.dir"] / "sgcap_grounders").iterdir())
  return file.read_text(), [x.read_bytes() for x in grounders]


def test_held_out_captions_change_no_graph(grounded, tmp_path):
  before = graphs_and_grounder(grounded.top / "photos", grounded.settings)
  run, root = (
    experiment.open(grounded.workdir),
    shutil.copytree(grounded.top / "photos", tmp_path / "photos"),
  )
  held_out = {
    x.file_name for split in ("val", "test") for x in run.dataset(split).examples
  }
  rows = (root / "captions.csv").read_text().splitlines()
  names = [row.split(",")[0] for row in rows]
  edited = [
    f"{name},A pink zebra under a kite." if name in held_out else row
    for name, row in zip(names, rows, strict=True)
  ]
  assert edited != rows
  (root / "captions.csv").write_text("\n".join(edited))
  graphs, grounders = graphs_and_grounder(
    root, grounded.settings | {"data.dir": tmp_path / "data"}
  )
  assert graphs == before[0] and grounders[0] in before[1]


def test_new_queries_do_not_run_the_detector_again(grounded, tmp_path, monkeypatch):
  monkeypatch.setattr(OwlPass, "__call__", lambda *_: pytest.fail("OWL-ViT ran again."))
  settings = grounded.settings | {"graphs.source": "spatial", "regions.source": "detr"}
  settings |= {"data.root": grounded.top / "photos", "regions.count": 5}
  summary = experiment.prepare("custom.py", settings).summary()
  assert 0 < summary["train"]["regions"] <= 5 * summary["train"]["images"]
  assert summary["train"]["triples"] and "Visual Genome" in summary["notes"][0]


def test_an_export_captions_alike_and_holds_no_image(grounded, tmp_path, owl):
  files = experiment.export(grounded.workdir, tmp_path / "model")["files"]
  assert "grounder.safetensors" in files and "graph_index.safetensors" not in files
  exported = inference.load(
    tmp_path / "model", {"detector.weights": owl["detector.weights"]}
  )
  assert exported(grounded.green) == grounded.captioner(grounded.green)
  grounder, images = (
    model_in(tmp_path / "model").grounder(),
    len(experiment.open(grounded.workdir).dataset("train")),
  )
  assert all(images not in x.shape for x in grounder.tables)
  (tmp_path / "model" / "grounder.safetensors").write_bytes(b"")
  with pytest.raises(
    UserError, match=r"grounder\.safetensors is not as a run wrote it"
  ):
    inference.load(tmp_path / "model", {"detector.weights": owl["detector.weights"]})


@pytest.mark.parametrize("caption", ["A {} disc on the table.", own_photos.RUSSIAN])
def test_fine_tuning_keeps_the_grounder_unless_it_lacks_the_nouns(
  grounded, tmp_path, caption
):
  own_photos.write(tmp_path / "more", caption, first=30)
  if caption == own_photos.RUSSIAN:  # A stray English caption teaches nothing.
    with (tmp_path / "more/captions.csv").open("a") as table:
      table.write("shot30.png,A zebra under a kite.\nshot31.png,A zebra.\n")
  settings = {"train.init_from": grounded.workdir, "data.root": tmp_path / "more"}
  prepared = experiment.prepare("custom.py", settings | {"data.dir": tmp_path / "data"})
  assert prepared.summary()["train"]["images"]
  assert not (tmp_path / "data" / "sgcap_grounders").exists()


def test_fine_tuning_on_other_graphs_does_not_inherit_the_detector(grounded):
  settings = {"train.init_from": grounded.workdir, "graphs.source": "spatial"}
  config = resolve.without_data(experiment.load_config("custom.py", settings))
  assert (config.detector.weights, config.detector.image_size) == (DETR, 320)
  assert (config.detector.threshold, config.train.graph_only) == (0.5, 0)


def test_another_data_set_gets_the_graphs_of_new_photographs(grounded, tmp_path):
  photos = own_photos.write(tmp_path / "new", "A {} disc on a table.", 8, first=60)
  settings = {"data.root": tmp_path / "new", "graphs.corrupt.shuffle": 0}
  examples = experiment.open(grounded.workdir, settings).dataset("test").examples
  assert len(examples) == len(photos)
  for example in examples:
    seen = grounded.captioner.perceive(tmp_path / "new" / example.file_name).graph
    np.testing.assert_allclose(example.graph.object_scores, seen.object_scores, 1e-3)


def test_training_images_keep_their_folds_when_a_caption_is_edited(grounded, tmp_path):
  root = shutil.copytree(grounded.top / "photos", tmp_path / "photos")
  table = (root / "captions.csv").read_text()
  (root / "captions.csv").write_text(table.replace("red disc", "red round disc"))
  both = (experiment.open(grounded.workdir, x) for x in ({}, {"data.root": root}))
  before, after = (run.dataset("train").examples for run in both)
  assert [x.captions for x in before] != [x.captions for x in after]
  for old, new in zip(before, after, strict=True):
    np.testing.assert_array_equal(old.graph.object_scores, new.graph.object_scores)


def test_a_run_in_which_nothing_is_detected_trains_on(grounded, tmp_path, sgcap):
  settings = grounded.settings | {"detector.threshold": 1, "train.max_steps": 1}
  assert sgcap(*own_photos.command(grounded.top / "photos", tmp_path, settings))[
    "images"
  ]
  assert "sure of no object" in sgcap.err
  assert inference.load(tmp_path)(grounded.green).objects == []


def test_data_without_training_images_get_graphs(grounded, tmp_path):
  for number, split in enumerate(("val", "test")):
    own_photos.write(tmp_path / "new" / split, count=3, first=40 + 10 * number)
  scores = experiment.evaluate(
    grounded.workdir, "test", {"data.root": tmp_path / "new"}
  )
  assert scores["images"] == 3 and "objects" in scores["graph_tuples"]


def test_the_tool_that_measures_obedience_judges_captions():
  graph = Graph.from_relations(["dog", "sofa"], [(0, "on", 1)])
  other = Graph.from_relations(["cat", "dog"], [(0, "on", 1), (1, "sit next to", 0)])
  editor = obedience.Editor([graph, other])
  cat, beside = editor.new_object(graph), editor.new_predicate(graph)
  assert cat.graph.triples() == [("cat", "on", "sofa")]
  assert [cat.is_obeyed(x) for x in ("two cats", "a cat and a dog", "a sofa")] == [
    True,
    False,
    False,
  ]
  assert beside.is_obeyed("a dog sitting next to a sofa")
  assert not beside.is_obeyed("a dog next to a sofa")


SEEN = Graph.from_relations(
  ["dog", "sofa", "lamp"],
  [(0, "on", 1), (2, "near", 1)],
  np.array([[0, 0, 0.5, 0.5], [0, 0.4, 1, 1], [0.8, 0, 1, 0.5]]),
  [["black"], [], []],
)


@pytest.mark.parametrize(
  ("change", "subject"),
  [
    ({"labels": ["dog", "sofa", "cat"]}, ("cat", "near", "sofa")),
    ({"labels": ["cat", "sofa", "lamp"]}, ("cat", "on", "sofa")),
    ({"predicates": ["on", "behind"]}, ("lamp", "behind", "sofa")),
    ({"attributes": [["black"], [], ["red"]]}, ("red lamp", "near", "sofa")),
    ({"attributes": [[], [], []]}, ("dog", "on", "sofa")),
  ],
)
def test_a_caption_is_about_what_was_edited(change, subject):
  given = Graph(**vars(SEEN) | change)
  assert not edits.says_the_same(given, SEEN)
  assert next(edits.subjects(given, SEEN)) == subject


@pytest.mark.parametrize(
  ("written", "expected"),
  [
    ("a orange cat on an uniform", "an orange cat on a uniform"),
    ("a suv with an usb cable", "an suv with a usb cable"),
    ("a cat in a snow with a uniforms", "a cat in the snow with the uniforms"),
    ("a orange snow on a snow suv", "the orange snow on a snow suv"),
    ("the letter a on a cat", "the letter a on a cat"),
    ("un gato junto a orange", "un gato junto a orange"),
  ],
)
def test_an_article_suits_the_word_of_an_edit_that_follows(written, expected):
  words = Vocabulary(dict.fromkeys(["a", "an", "the", *written.split()]))
  labels = ["cat", "uniform", "suv", "usb cable", "snow"]
  colours = [["orange"], [], [], [], []]
  graph = Graph.from_relations(labels, [], None, colours)
  tokens = edits.with_agreeing_articles(np.array([words.encode(written)]), graph, words)
  assert words.decode(tokens) == [expected]


def test_the_order_and_the_scores_of_a_graph_are_no_edit():
  relations, words = [(0, "near", 1), (2, "on", 1)], [[], [], ["black"]]
  assert edits.says_the_same(
    Graph.from_relations(["lamp", "sofa", "dog"], relations, None, words), SEEN
  )


@pytest.mark.parametrize(
  ("name", "settings", "expected"),
  [
    ("coco.py", {}, ("grounded", OWL, 768, 0.67, 0.15)),
    ("coco.py:small", {}, ("grounded", OWL, 448, 0.67, 0.15)),
    ("coco.py:small,g", {}, ("grounded", OWL, 448, 0.67, 0)),
    ("custom.py", {"detector.image_size": 384}, ("grounded", OWL, 384, 0.67, 0.15)),
    ("coco.py:small", {"graphs.source": "spatial"}, ("spatial", DETR, 320, 0.5, 0)),
    ("coco.py", {"regions.source": "detr"}, ("captions", DETR, 640, 0.5, 0)),
    ("coco.py", {"regions.source": "files"}, ("captions", DETR, 640, 0.5, 0)),
  ],
)
def test_the_detector_suits_the_graphs(name, settings, expected):
  config = resolve.without_data(experiment.load_config(name, settings))
  detector = (config.detector[key] for key in ("weights", "image_size", "threshold"))
  assert (config.graphs.source, *detector, config.train.graph_only) == expected


def test_grounded_graphs_beside_detrs_regions_are_refused():
  settings = {"graphs.source": "grounded", "regions.source": "detr"}
  with pytest.raises(UserError, match=f"--config.detector.weights={OWL}"):
    resolve.without_data(experiment.load_config("coco.py", settings))


def test_a_parser_learns_on_the_detectors_boxes(owl, tmp_path, lengthy):
  settings = {key: owl[key] for key in ("detector.weights", "detector.image_size")}
  settings |= {"data.source": "scenes", "data.scenes": 40, "train.max_steps": 2}
  settings |= {"proposals.count": 6, "inference.max_objects": 6, "model.fc_width": 8}
  settings |= {"train.relations.task.boxes": 6, "train.relations.task.pairs": 8}
  run = experiment.train("parser.py:detector", tmp_path / "parser", settings)
  assert "SGGen/R@50" in run.scores("test")
  assert (
    experiment.evaluate(tmp_path / "parser")["SGGen/R@50"]
    == run.scores("test")["SGGen/R@50"]
  )
  graph = inference.load_parser(tmp_path / "parser")(np.zeros((40, 60, 3), np.uint8))
  assert graph["triples"] and {x["label"] for x in graph["objects"]} <= set(run.classes)
