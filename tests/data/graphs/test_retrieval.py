"""Graphs from the training captions, and a run that reads them and no pixels."""

import shutil

import numpy as np
import own_photos
import pytest
import threadpoolctl
from PIL import Image

from sgcap_jax import UserError, experiment, inference, main
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._records import graph_to_record

NOUNS = ("dog", "cat", "horse", "sofa", "field", "road")
SETTINGS = own_photos.CHEAP | {
  **own_photos.STEADY,
  "regions.source": "none",
  "graphs.source": "captions",
  "model.encoder.hidden": 32,
  "model.dropout": 0,
  "vectors.width": 8,
  "train.cross_entropy.epochs": 60,
  "train.cross_entropy.validate_every": 60,
}


def invent(seed, count):
  rng = np.random.default_rng(seed)
  features = rng.normal(size=(count, 24)).astype(np.float16)
  pairs = (rng.choice(NOUNS, 2, replace=False) for _ in range(count))
  return features, [[f"a red {a} on a {b}", f"two {a}s"] for a, b in pairs]


def index_of(features, captions):
  return GraphIndex.build(
    {}, [*zip(features, map(retrieval.stated, captions), strict=True)]
  )


def contents(graphs):
  return [
    {k: np.asarray(v, object).tolist() for k, v in graph_to_record(x).items()}
    for x in graphs
  ]


def test_each_small_system_is_solved_on_one_thread(monkeypatch):
  threads, solve = set(), np.linalg.solve

  def counting(*arguments):
    pools = threadpoolctl.threadpool_info()
    threads.update(x["num_threads"] for x in pools if x["user_api"] == "blas")
    return solve(*arguments)

  monkeypatch.setattr(np.linalg, "solve", counting)
  features, captions = invent(0, 20)
  with threadpoolctl.threadpool_limits(2, "blas"):
    list(index_of(features, captions).graphs(features))
  assert threads == {1}


def test_captions_vote_with_singular_nouns():
  assert retrieval.stated(["dogs on a sofa", "two dogs"]) == {
    ("dog",): 1,
    ("dog", "several"): 0.5,
    ("dog", "2"): 0.5,
    ("sofa",): 0.5,
    ("dog", "on", "sofa"): 0.5,
  }


@pytest.mark.parametrize("count", [20, 300])
def test_scores_are_those_of_kernel_ridge_regression(count):
  features, captions = invent(0, count + 1)
  (graph,) = index_of(features[1:], captions[1:]).graphs(features[:1])
  x = features / np.linalg.norm(features.astype(float), axis=1, keepdims=True)
  x -= x[1:].mean(axis=0)
  x /= np.linalg.norm(x, axis=1, keepdims=True)
  kernel = np.exp(2 * (x @ x.T - 1))
  near = np.argsort(-kernel[0])[1:129]
  inverse = np.linalg.inv(kernel[np.ix_(near, near)] + 0.5 * np.eye(len(near)))
  shares = [[np.mean([noun in y for y in captions[i]]) for noun in NOUNS] for i in near]
  expected = dict(zip(NOUNS, kernel[0, near] @ inverse @ shares, strict=True))
  found = dict(zip(graph.labels, graph.object_scores, strict=True))
  assert found and found == pytest.approx(
    {noun: score for noun, score in expected.items() if score >= 0.08}, abs=1e-4
  )


@pytest.mark.parametrize("count", [2, 5, 200])
def test_the_captions_of_an_image_and_of_its_copies_do_not_reach_its_graph(count):
  features, captions = invent(count, count)
  features[1] = features[0] * np.random.default_rng(0).uniform(0.99, 1.01, 24)
  features = np.vstack([features, -features[:1]])
  captions += [["a dog"]]
  before = contents(index_of(features, captions).graphs(features))
  captions[:2] = [["an aardvark under a zebra"]] * 2
  after = contents(index_of(features, captions).graphs(features))
  assert after[:2] == before[:2]
  assert count < 5 or after[2:] != before[2:]


def test_images_that_are_all_much_alike_are_no_copies():
  noise = np.random.default_rng(0).normal(size=(40, 24))
  features = np.repeat(np.eye(24)[:2], 20, axis=0) + 0.03 * noise
  index = index_of(features, [["a dog"]] * 20 + [["a cat"]] * 20)
  assert [x.labels for x in index.graphs(features)] == [["dog"]] * 20 + [["cat"]] * 20


def test_an_only_image_gets_an_empty_graph():
  features, captions = invent(0, 1)
  assert next(index_of(features, captions).graphs(features)).labels == []


def write(root, held_out="A {} disc lies on paper."):
  """Discs on noise, so that no two are copies. The last eight are held out."""
  rng, rows = np.random.default_rng(0), ["file_name,split,caption"]
  for number, path in enumerate(own_photos.write(root, count=40)):
    noise = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
    Image.blend(Image.open(path), noise.resize((48, 48)), 0.35).save(path)
    split = "train" if number < 32 else ("val", "test")[number >= 36]
    text = "A {} disc lies on paper." if number < 32 else held_out
    rows.append(f"{path.name},{split},{text.format(own_photos.COLOURS[number % 4])}")
  (root / "captions.csv").write_text("\n".join(rows))
  return root


@pytest.fixture(scope="module")
def home(tmp_path_factory, lengthy):
  top = tmp_path_factory.mktemp("retrieval")
  settings = SETTINGS | {"data.dir": top / "data"}
  assert (
    main.main(own_photos.command(write(top / "photos"), top / "run", settings)) == 0
  )
  return top


@pytest.fixture(scope="module")
def captioner(home):
  return inference.load(home / "run")


def exported(sgcap, root, file, **more):
  flags = own_photos.command(root, root.parent / "new", SETTINGS | more)
  sgcap("prepare", *flags, f"--export_graphs={file}")
  return file.read_text()


def test_held_out_captions_change_no_graph(home, sgcap, tmp_path):
  other = write(tmp_path / "photos", "A {} zebra under a tree.")
  ours = exported(sgcap, home / "photos", tmp_path / "a.jsonl")
  assert '"attributes": ["red"' in ours
  assert exported(sgcap, other, tmp_path / "b.jsonl") == ours


def test_it_describes_from_graphs_alone(home):
  results = experiment.open(home / "run").results("test")
  for image_id, (reference,) in results.references.items():
    assert results.captions[image_id] == reference.lower().rstrip(".")
  found = results.scores["graph_tuples"]
  assert found["objects"] == found["triples"] == {"precision": 1, "recall": 1}
  assert found["attributes"]["recall"] == 1


def test_a_photograph_gets_its_prepared_graph_from_the_workdir_alone(
  home, sgcap, tmp_path
):
  run, workdir = experiment.open(home / "run"), tmp_path / "run"
  examples = [run.dataset(split).examples[0] for split in ("train", "test")]
  shutil.copytree(home / "run", workdir)
  for example in examples:
    path = shutil.copy(home / "photos" / example.file_name, tmp_path / "a.png")
    line, graph = sgcap("parse", f"--workdir={workdir}", path), example.graph
    assert [x["attributes"] for x in line["objects"]] == [*map(list, graph.attributes)]
    assert [x["box"] for x in line["objects"]] == [None, None]
    scores = [x["score"] for x in line["objects"]]
    assert scores == pytest.approx(graph.object_scores, abs=1e-3)

  file = workdir / "graph_index.safetensors"
  file.write_bytes(file.read_bytes().replace(b'"red"', b'"rod"'))
  assert "it was edited" in sgcap("parse", f"--workdir={workdir}", path, fails=True)
  file.write_bytes(b"cut")
  assert "as a run wrote" in sgcap("parse", f"--workdir={workdir}", path, fails=True)
  file.unlink()
  assert "is missing" in sgcap("parse", f"--workdir={workdir}", path, fails=True)


def test_an_edited_graph_steers_the_caption(home, captioner):
  graph = inference.load_parser(home / "run")(path := home / "photos/shot36.png")
  assert captioner(path, graph=graph).caption == "a red disc lies on paper"
  own, given = captioner(path, count=1), captioner(path, count=1, graph=graph)
  assert given.triples == own.triples
  log_probs = (x.captions[0]["log_prob"] for x in (given, own))
  assert next(log_probs) == pytest.approx(next(log_probs), rel=1e-3)
  assert captioner(path.read_bytes(), graph=captioner(path)) == captioner(path)
  graph["objects"][0]["attributes"] = ["blue"]
  assert captioner(path, graph=graph).caption == "a blue disc lies on paper"
  typed = {"objects": [{"label": "Disc", "attributes": "green"}]}
  found = captioner(path, graph=typed | {"triples": ["disc, lay on, paper"]})
  assert found.caption == "a green disc lies on paper"
  assert found.triples[0]["pair"] == [0, 1]


@pytest.mark.parametrize(
  ("graph", "message"),
  [
    ({"objects": ["disk"]}, "'disk', which this run does not know.* are disc"),
    ({"objects": ["disc"] * 13}, "13 objects, and this run reads at most 12"),
    ({"objects": ["disc"] * 2, "triples": ["disc, lay on, paper"]}, "2 objects have"),
    (
      {"triples": [dict(subject="disc", predicate="on", object="x", pair=[0, 1])]},
      "0 objects have that label",
    ),
    ({"objects": [{"label": "disc", "attributes": [None]}]}, "a list of words"),
    ({"objects": [{"label": "disc", "score": 80}]}, "should be from 0 to 1"),
    ({"triples": ["(disc)"]}, "needs a subject"),
    ({"edges": []}, "should have `objects`, `triples` or"),
  ],
)
def test_a_bad_graph_is_refused_with_its_cause(home, captioner, graph, message):
  with pytest.raises(UserError, match=message):
    captioner(home / "photos/shot0.png", graph=graph)


def test_no_image_of_a_parent_votes_in_a_fine_tuned_run(home, sgcap, tmp_path):
  own_photos.write(tmp_path / "photos", "A {} ball on a lawn.", first=100)
  parent = {"train.init_from": home / "run"}
  text = exported(sgcap, tmp_path / "photos", tmp_path / "a.jsonl", **parent)
  assert '"label": "ball"' in text and "disc" not in text


def test_only_english_captions_vote_and_the_others_are_counted(sgcap, tmp_path):
  root = write(tmp_path / "photos")
  header, *rows = (root / "captions.csv").read_text().splitlines()
  terse = [x.replace(",A ", ",").replace(" lies on ", " touching ") for x in rows]
  (root / "captions.csv").write_text("\n".join([header, *terse]))
  expected = exported(sgcap, root, tmp_path / "a.jsonl")
  assert '"label": "disc"' in expected and "not English" not in sgcap.err
  others = "Eine Scheibe liegt auf dem Papier.", "纸上有一个圆盘。"
  translated = [f"{x.rpartition(',')[0]},{text}" for x in rows for text in others]
  (root / "captions.csv").write_text("\n".join([header, *terse, *translated]), "utf-8")
  assert exported(sgcap, root, tmp_path / "b.jsonl") == expected
  assert "64 of the 96 captions are not English" in sgcap.err


def test_other_features_and_other_languages_are_refused(home, sgcap, tmp_path):
  flags = f"--workdir={home / 'run'}", "--config.regions.image_size=64"
  assert "on other features" in sgcap("evaluate", *flags, fails=True)
  own_photos.write(tmp_path, "Круг цвета {} лежит на столе.")
  command = own_photos.command(tmp_path, tmp_path / "run", SETTINGS)
  assert "reads English" in sgcap("prepare", *command, fails=True)


@pytest.mark.parametrize(
  ("caption", "source", "focus"),
  [("A {} disc lies on paper.", "grounded", 0.3), ("Круг цвета {}.", "spatial", 0)],
)
def test_the_language_decides_what_is_left_open(
  tmp_path, caplog, caption, source, focus
):
  own_photos.write(tmp_path, caption)
  with caplog.at_level("INFO"):
    config = resolve.fitted(
      experiment.load_config("custom.py", {"data.root": tmp_path})
    )
  assert (config.graphs.source, config.train.focus) == (source, focus)
  assert ("do not read as English" in caplog.text) == (source == "spatial")
