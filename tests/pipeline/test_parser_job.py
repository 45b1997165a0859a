"""A parser's whole job."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import runs
import tiny_detr
from etils.epath import Path

from sgcap_jax import main
from sgcap_jax._pipeline import export
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.parsing import job
from sgcap_jax._pipeline.parsing.corpus import Corpus, GivenGraphs
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._records import AnnotatedImage, Graph
from sgcap_jax.tasks._parsing import Objects

SETTINGS = {
  "data.source": "scenes",
  "data.scenes": 200,
  "model.hidden": 16,
  "model.dropout": 0.2,
  "train.batch_size": 16,
  "train.log_every": 1,
  "train.relations.epochs": 8,
  "train.relations.learning_rate": 0.02,
  "train.relations.validate_every": 4,
}
LOSES = "loses to the frequency baseline on validation"


def command(workdir, settings=()):
  flags = runs.flags(SETTINGS | dict(settings))
  return ["--config=configs/parser.py", f"--workdir={workdir}", *flags]


@pytest.fixture(scope="module")
def compiled():
  """The names of the programs that were compiled, or fetched from the cache."""
  return []


@pytest.fixture(scope="module")
def finished(tmp_path_factory, compiled):
  folder = tmp_path_factory.mktemp("parser")
  with runs.noting_programs(compiled):
    assert main.main(command(folder)) == 0
  return folder


def test_it_learns_from_geometry_what_labels_cannot_tell(sgcap, finished, tmp_path):
  scores = sgcap(*command(finished))
  assert scores == runs.read(finished / "results" / "test" / "scores.json")
  assert set(scores["unavailable"]) == {"SGCls", "SGGen"}
  flags = runs.flags({key: SETTINGS[key] for key in ("data.source", "data.scenes")})
  counted = sgcap(
    "--config=parser.py:labels,frequency", f"--workdir={tmp_path}", *flags
  )
  assert counted["images"] == scores["images"]
  assert scores["PredCls/R@20"] > 0.9 > 0.5 > counted["PredCls/R@20"]
  ours, theirs = (
    runs.read(x / "results/val/scores.json") for x in (finished, tmp_path)
  )
  assert ours["frequency_baseline"] == {"PredCls/R@50": theirs["PredCls/R@50"]}
  assert not any(LOSES in x.read_text() for x in finished.glob("logs/*"))
  rows = runs.read(tmp_path / "results/test/per_image.json")
  assert len({row["image_id"] for row in rows}) == counted["images"]
  mean = np.mean([row["PredCls/R@50"] for row in rows])
  assert mean == pytest.approx(counted["PredCls/R@50"])


def test_the_card_of_its_export_has_its_recalls(sgcap, finished, tmp_path):
  sgcap("export", f"--workdir={finished}", f"--out={tmp_path}")
  lines = (tmp_path / "README.md").read_text().splitlines()
  header, row = (x.strip("| ").split(" | ") for x in lines if "R@" in x or "Cls" in x)
  scores = runs.read(finished / "results/test/scores.json")
  assert {f"{row[0]}/{x}": y for x, y in zip(header[1:], row[1:], strict=True)} == {
    name: f"{x:.3f}" for name, x in scores.items() if name.startswith("PredCls/")
  }


def test_a_fine_tuned_runs_export_lists_no_file_name_of_a_parser(finished):
  parser = TrainedModel.load(Workdir(Path(finished))).parser
  listing = dataclasses.replace(
    parser, seen=["name ward 3/smith", "photo 1f"], held_out=["name ward 4/jones"]
  )
  shared = export._without_names(listing)
  assert [*shared.seen, *shared.held_out] == ["photo 1f"]
  assert shared.checksum == parser.checksum


def test_scoring_compiles_nothing_that_validation_has(finished, compiled):
  assert compiled.count("jit(per_device)") == 3  # update, validation and the baseline


def test_a_run_says_when_it_loses_to_counting(sgcap, tmp_path):
  untrained = {"train.relations.learning_rate": 0, "train.max_steps": 1}
  sgcap(*command(tmp_path, untrained))
  assert LOSES in sgcap.err


def test_evaluate_agrees_with_validation_whatever_the_batch(sgcap, finished, tmp_path):
  workdir = shutil.copytree(finished, tmp_path / "moved")
  flags = f"--workdir={workdir}", "--split=val"
  scores = sgcap("evaluate", *flags, "--config.evaluate.batch_size=3")
  assert scores == runs.read(finished / "results" / "val" / "scores.json")
  assert scores["PredCls/R@50"] == pytest.approx(
    scores["checkpoint"]["validation_score"]
  )

  # Triples of the objects that the parser is not asked about count as missed.
  fewer = sgcap("evaluate", *flags, "--config.inference.max_objects=2")
  assert fewer["relations"] == scores["relations"]
  assert fewer["PredCls/R@50"] <= 0.5
  assert len(list(workdir.glob("results/val*"))) == 2

  # Three training images lack labels that the parser knows.
  sample = sgcap("evaluate", *flags, "--config.data.max_images=3")
  assert (sample["relations"], sample["relations_with_other_labels"]) == (6, 0)


@pytest.mark.usefixtures("lengthy")
def test_a_stopped_run_on_one_device_ends_the_same(finished, tmp_path, monkeypatch):
  save = Checkpoints.save

  def save_and_stop(self, *arguments):
    save(self, *arguments)
    monkeypatch.undo()
    raise KeyboardInterrupt

  monkeypatch.setattr(Checkpoints, "save", save_and_stop)
  config = configs.override(configs.from_file("parser.py"), SETTINGS)
  arguments = (
    config,
    Corpus(ParserSettings.read(config)),
    Workdir(tmp_path),
    Parallel(devices=jax.devices()[:1]),
  )
  with pytest.raises(KeyboardInterrupt):
    job.run(*arguments)
  job.run(*arguments)
  found, expected = (runs.logged(x, "loss", "relations") for x in (tmp_path, finished))
  np.testing.assert_allclose(found, expected, atol=2e-3)


def test_other_settings_or_graphs_are_refused(sgcap, finished, tmp_path):
  error = sgcap(*command(finished, {"model.rounds": 0}), fails=True)
  assert "model.rounds was 2 and is 0" in error
  root = scenes.write(tmp_path, SETTINGS["data.scenes"], 0)
  runs.write(root / "scene_graphs.json", runs.read(root / "scene_graphs.json")[1:])
  error = sgcap(*command(finished, {"data.dir": tmp_path}), fails=True)
  assert "changed: scene_graphs.json" in error


def test_a_parser_does_not_caption(sgcap, finished):
  error = sgcap("caption", f"--workdir={finished}", "a.jpg", fails=True)
  assert "holds a parser, not a captioner" in error


@pytest.mark.usefixtures("lengthy")
def test_a_captioner_is_told_if_its_parser_saw_its_test_images(
  sgcap, finished, tmp_path
):
  settings = {
    "graphs.source": "parser",
    "graphs.parser": finished,
    "detector.weights": tiny_detr.write(tmp_path),
    "detector.image_size": 64,
  }
  flags = "prepare", "--config=configs/demo.py"
  summary = sgcap(*flags, *runs.flags(runs.TINY | settings))
  assert summary["notes"][0].startswith("The parser learned from the graphs of")
  settings["regions.source"] = "rpn"
  assert "no boxes of its own" in sgcap(*flags, *runs.flags(settings), fails=True)


@runs.exhaustive
@pytest.mark.parametrize("model", ["message_passing", "factorizable"])
def test_scenes_are_parsed_from_pixels_alone(sgcap, slow, tmp_path, model):
  scores = sgcap(f"--config=configs/parser.py:scenes,{model}", f"--workdir={tmp_path}")
  assert scores["SGGen/R@50"] >= 0.8


@pytest.mark.parametrize(
  "model", ["fusion", "message_passing", "factorizable", "frequency"]
)
def test_the_full_preset_has_the_papers_shapes(model):
  config = configs.from_file(f"parser.py:full,{model}")
  parsing = job.networks.make_parsing(
    ParserSettings.read(config), classes=150, predicates=50
  )
  features = np.zeros((38, 38, 512), np.float32)

  def detect(key):
    frozen = {"proposals": parsing.proposals.init(key, features)["params"]}
    params = parsing.init(key, features)
    return parsing.detect(params, frozen, features)

  _, parse = jax.eval_shape(detect, jax.random.key(0))
  assert parse.predicate_logits.shape == (50 * 49, 51)
  assert parse.deltas.shape == (50, 151, 4)


@pytest.mark.parametrize(("weight", "expected"), [(0.0, "near"), (1.0, None)])
@pytest.mark.usefixtures("lengthy")
def test_it_trains_on_given_images_and_their_pairs_weights(tmp_path, weight, expected):
  """A fifth of the graphs state the one relation that all their images have."""
  boxes = [[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1], [0, 0.6, 0.3, 1]]

  def image(number):
    relations = [(2, "under", 0), *([(0, "near", 1)] if number % 5 == 0 else [])]
    graph = Graph.from_relations(["dog", "ball", "mat"], relations, boxes)
    return AnnotatedImage(str(number), str(number), graph, unstated_weight=weight)

  settings = SETTINGS | {
    "train.relations.task.boxes": 4,
    "train.relations.task.pairs": 6,
  }
  config = configs.override(configs.from_file("parser.py"), settings)
  corpus = Corpus(ParserSettings.read(config), GivenGraphs([*map(image, range(100))]))
  parser = job.run(config, corpus, Workdir(Path(tmp_path)))
  labels = np.array([parser.classes.index(x) + 1 for x in ("dog", "ball", "mat")])
  objects = Objects(np.float32(boxes), labels, np.ones(3, "f"), np.ones(3, bool))
  parse = jax.jit(parser.parsing.parse)(parser.params["relations"], None, objects)
  dog_to_ball = int(parse.predicate_logits[0].argmax())
  assert [None, *parser.predicates][dog_to_ball] == expected
