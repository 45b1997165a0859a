"""The whole chain, and captions of photographs from a workdir alone."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import runs
import safetensors.numpy
import tiny_detr
from PIL import ExifTags, Image
from vision.test_backbones import random_tensors

from sgcap_jax import UserError, inference, main
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.parsing import job
from sgcap_jax._pipeline.prepare.prepare import prepare
from sgcap_jax._pipeline.runs.parser import (
  RunningParser,
  TrainedParser,
  backbone_files_hash,
)
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.sources.regions import Detector
from sgcap_jax.data._datasets import scenes

CHAIN = runs.TINY | {
  "data.source": "coco",
  "data.test_fraction": 0.2,
  "graphs.source": "parser",
  "graphs.max_relations": 3,
  # Enough to learn its few images by heart, so that its captions differ.
  "model.hidden": 32,
  "model.dropout": 0,
  "train.cross_entropy.learning_rate": 0.01,
  "train.cross_entropy.epochs": 40,
  "train.cross_entropy.validate_every": 40,
  "train.self_critical.epochs": 0,
  "parser.data.val_fraction": 0.2,
  "parser.model.hidden": 24,
  "parser.model.rounds": 1,
  "parser.model.fc_width": 32,
  "parser.model.pool_size": 2,
  "parser.regions.image_size": 48,
  "parser.proposals.sizes": "8,20",
  "parser.proposals.width": 8,
  "parser.proposals.min_side": 2,
  "parser.inference.max_objects": 5,
  "parser.train.proposals.epochs": 20,
  "parser.train.proposals.validate_every": 20,
  "parser.train.relations.epochs": 30,
  "parser.train.relations.validate_every": 30,
  "parser.train.relations.learning_rate": 0.01,
  "parser.train.relations.task.boxes": 6,
  "parser.train.relations.task.pairs": 8,
}


@dataclasses.dataclass
class Run:
  folder: object
  settings: dict

  def command(self, changes=()):
    flags = runs.flags(self.settings | dict(changes))
    return ["--config=configs/demo.py", f"--workdir={self.folder / 'run'}", *flags]


def train(folder, settings):
  root = scenes.write(folder, 70, 0)
  shutil.copytree(root, folder / "graphs")
  for number, size in enumerate([(96, 60), (50, 96)] * 20, 1):
    file = root / "images" / f"{number:06d}.png"
    Image.open(file).resize(size).save(file)
  places = {
    "data.root": root,
    "data.dir": folder / "data",
    "graphs.root": folder / "graphs",
  }
  run = Run(folder, CHAIN | places | settings)
  assert main.main(run.command()) == 0
  return run


@pytest.fixture(scope="module")
def by_detr(tmp_path_factory, lengthy):
  folder = tmp_path_factory.mktemp("detr")
  settings = {
    "regions.source": "detr",
    "detector.weights": tiny_detr.write(folder / "weights"),
    "detector.image_size": 96,
    "detector.threshold": 0.1,
    "graphs.label_map": "kite=green triangle",
    "parser.model.inputs": "labels,geometry",
    "decode.method": "greedy",
  }
  return train(folder, settings)


@pytest.fixture(scope="module")
def by_rpn(tmp_path_factory, lengthy):
  settings = {"regions.source": "rpn", "parser.model.inputs": "pixels,labels"}
  return train(tmp_path_factory.mktemp("rpn"), settings)


@pytest.fixture(params=["by_detr", "by_rpn"])
def run(request):
  return request.getfixturevalue(request.param)


@pytest.fixture
def caption(capsys):
  def lines(workdir, *arguments, status=0):
    capsys.readouterr()
    assert (
      main.main(["caption", f"--workdir={workdir}", *map(str, arguments)]) == status
    )
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

  return lines


def photo(run, image_id=1):
  return run.settings["data.root"] / "images" / f"{int(image_id):06d}.png"


def test_a_file_gets_its_records_caption_with_nothing_but_the_moved_workdir(
  run, caption, tmp_path
):
  old = Workdir(run.folder / "run")
  splits = prepare(Sources.of(old.config()), old).splits
  examples = splits["val"] + splits["test"]
  expected = {
    str(result["image_id"]): result["caption"]
    for split in ("val", "test")
    for result in runs.read(old.path / "results" / split / "captions.json")
  }
  assert len(set(expected.values())) > 1
  files = [shutil.copy(photo(run, e.image_id), tmp_path) for e in examples]
  moved = shutil.copytree(old.path, tmp_path / "moved run")
  gone = [run.folder / name for name in ("run", "data", "graphs", "sgcap_scenes")]
  for path in gone:
    path.rename(path.with_suffix(".away"))
  try:
    lines = caption(moved, *files)
    assert not any(path.exists() for path in gone)
  finally:
    for path in gone:
      path.with_suffix(".away").rename(path)

  assert any(line["triples"] for line in lines)
  for line, file, example in zip(lines, files, examples, strict=True):
    graph, size = example.graph, Image.open(file).size
    assert (line["file"], line["caption"]) == (file, expected[example.image_id])
    assert [item["label"] for item in line["objects"]] == graph.labels
    boxes = np.reshape([item["box"] for item in line["objects"]], (-1, 4))
    np.testing.assert_allclose(boxes, graph.boxes * (size + size), atol=0.06)
    assert [[t["subject"], t["predicate"], t["object"]] for t in line["triples"]] == [
      [graph.labels[s], p, graph.labels[o]]
      for (s, o), p in zip(graph.pairs, graph.predicates, strict=True)
    ]


def test_the_parser_never_sees_the_captioners_held_out_images(run):
  results = run.folder / "run" / "results"
  held_out = {
    str(row["image_id"])
    for file in results.glob("*/captions.json")
    for row in runs.read(file)
  }
  parser = runs.read(run.folder / "run" / "parser" / "parser.json")
  count, tested = parser["scores"]["left_out"]["held out"], parser["scores"]["images"]
  assert not held_out & set(parser["coco_ids"])
  assert 0 < count == 70 - tested - len(parser["coco_ids"])
  notes = runs.read(results / "test" / "scores.json")["notes"]
  assert notes[0].startswith(
    f"{count} graphs of the images that the captioner holds out"
  )


def test_names_are_mapped_for_the_parser_and_the_rest_reported(by_detr):
  notes = runs.read(by_detr.folder / "run" / "results" / "test" / "scores.json")[
    "notes"
  ]
  assert "trained on the boxes of COCO" in notes[1]
  assert notes[2].endswith("kite=green triangle.")
  assert notes[3].endswith("names one: zebra.")


def test_each_stage_is_cached(by_detr, sgcap, monkeypatch):
  monkeypatch.setattr(job, "_train", None)
  monkeypatch.setattr(Detector, "__call__", None)
  first = sgcap("prepare", *by_detr.command())["stores"]
  for change in ({"graphs.source": "spatial"}, {"graphs.label_map": "kite=red square"}):
    stores = sgcap("prepare", *by_detr.command(change))["stores"]
    assert [name for name in first if first[name] != stores[name]] == ["graphs"]
  stores = sgcap("prepare", *by_detr.command({"regions.source": "none"}))["stores"]
  assert stores == {name: first[name] for name in ("captions", "graphs")}


@pytest.mark.usefixtures("lengthy")
def test_a_run_keeps_its_parser_when_the_prepared_data_are_gone(
  by_detr, sgcap, tmp_path, monkeypatch
):
  monkeypatch.setattr(job, "_train", None)
  workdir = shutil.copytree(by_detr.folder / "run", tmp_path / "run")
  scores = sgcap("evaluate", f"--workdir={workdir}", f"--config.data.dir={tmp_path}")
  assert scores == runs.read(
    by_detr.folder / "run" / "results" / "test" / "scores.json"
  )


def test_another_seed_or_a_child_run_trains_no_new_parser(by_rpn, monkeypatch):
  monkeypatch.setattr(job, "_train", None)
  workdir = Workdir(by_rpn.folder / "run")
  config, expected = workdir.config(), TrainedParser.find(workdir.parser).digest
  config.seed = 1
  assert prepare(Sources.of(config), workdir).parser.digest == expected
  config.train.init_from = str(workdir.path)
  assert prepare(Sources.of(config)).parser.digest == expected


def test_a_local_copy_stands_in_for_the_parsers_backbone(by_rpn, tmp_path):
  safetensors.numpy.save_file(random_tensors(), tmp_path / "model.safetensors")
  trained = TrainedParser.find(by_rpn.folder / "run" / "parser")
  moved = dataclasses.replace(
    trained, backbone=backbone_files_hash(str(tmp_path), None)
  )
  assert (
    "conv1"
    in RunningParser(moved.settings, lambda: moved, str(tmp_path))
    .weights["backbone"]
    .params
  )
  with pytest.raises(UserError, match="not the backbone that the parser learned on"):
    RunningParser(moved.settings, lambda: moved, "tiny").backbone_name()


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"graphs.label_map": "kite:square"}, "Write it as"),
    ({"detector.weights": "/nowhere"}, "there is no /nowhere/config.json"),
    ({"graphs.parser": "/nowhere"}, "but not both"),
    ({"graphs.files": "/nowhere"}, "read only with --config.graphs.source=files"),
  ],
)
def test_a_mistake_is_named_before_the_parser_trains(
  by_detr, sgcap, tmp_path, change, message
):
  flags = runs.flags(by_detr.settings | change | {"data.dir": tmp_path})
  assert message in sgcap("prepare", "--config=demo.py", *flags, fails=True)
  assert not list(tmp_path.iterdir())


def test_regions_may_be_the_parsers_own_objects(by_rpn):
  workdir = Workdir(by_rpn.folder / "run")
  config = workdir.config()
  config.regions.update(source="parser", count=config.graphs.max_objects)
  prepared = prepare(Sources.of(config), workdir)
  for example in prepared.splits["test"]:
    boxes = prepared.stores["regions"][example.regions_row]["boxes"]
    np.testing.assert_allclose(boxes, example.graph.boxes, atol=1e-5)


def test_a_bad_file_gets_an_error_line_and_the_rest_go_on(by_detr, caption, tmp_path):
  folder, empty = tmp_path / "my photos", tmp_path / "empty"
  (folder / "more").mkdir(parents=True)
  empty.mkdir()
  upright, exif = Image.open(photo(by_detr)), Image.Exif()
  exif[ExifTags.Base.Orientation] = 6
  upright.save(folder / "a.PNG")
  (folder / "b.jpg").write_text("<html>")
  (folder / "c.png").write_bytes((folder / "a.PNG").read_bytes()[:200])
  upright.resize((3000, 2)).save(folder / "é\n.webp")
  upright.rotate(90, expand=True).save(folder / "more" / "a.png", exif=exif)

  paths = folder, tmp_path / "absent.jpg", empty, f"--draw={tmp_path / 'drawn'}"
  lines = caption(by_detr.folder / "run", *paths, status=1)
  assert ["error" in line for line in lines] == [0, 1, 1, 0, 0, 1, 1]
  assert set(lines[1]) == {"file", "error"}
  plain, turned = lines[0], lines[4]
  assert all(plain[key] == turned[key] for key in ("caption", "objects", "triples"))
  names = sorted(path.name for path in (tmp_path / "drawn").iterdir())
  assert names == ["a-2.graph.png", "a.graph.png", "é\n.graph.png"]
  np.testing.assert_array_equal(*(Image.open(x["drawing"]) for x in (plain, turned)))

  captioner = inference.load(by_detr.folder / "run", {"decode.beam_size": 3})
  for given in (folder / "a.PNG", Image.open(folder / "more" / "a.png")):
    assert dataclasses.asdict(captioner(given)).items() < plain.items()


def test_parse_gives_captions_graphs_from_either_workdir(by_detr, sgcap):
  path, workdir = photo(by_detr), by_detr.folder / "run"
  line = sgcap("caption", f"--workdir={workdir}", path)
  assert line.pop("caption") and line["triples"]
  del line["grounding"], line["text"]
  assert sgcap("parse", f"--workdir={workdir}", path) == line
  config = Workdir(workdir).config()
  keys = ("detector.weights", "detector.image_size", "detector.threshold")
  keys += ("graphs.label_map", "graphs.max_objects", "graphs.max_relations")
  (parser,) = (by_detr.folder / "data/sgcap_parsers").iterdir()
  flags = runs.flags({key: config[key] for key in keys})
  assert sgcap("parse", f"--workdir={parser}", path, *flags) == line
  error = sgcap("parse", f"--workdir={parser}", path, "--config.seed=1", fails=True)
  assert "cannot change seed" in error
  assert inference.load(workdir)(path, graph=line).objects[0]["box"] == pytest.approx(
    line["objects"][0]["box"]
  )


def test_a_drawing_has_its_boxes_where_the_objects_are():
  cat = {"label": "cat", "score": 1, "box": [50, 25, 150, 75]}
  found = inference.Description("a cat", [cat], [])
  picture = np.asarray(inference.draw(Image.new("L", (200, 100), 255), found))
  is_inked = (picture[:400, :800] != 255).any(axis=-1)
  # The tag above the box is shorter than any of its sides.
  (columns,), (rows,) = (np.nonzero(is_inked.sum(axis) > 150) for axis in (0, 1))
  assert [columns.min(), rows.min(), columns.max(), rows.max()] == (
    pytest.approx([200, 100, 600, 300], abs=2)  # The line is centred on the box's edge.
  )
  assert (picture[400:] != 255).any()


def test_other_weights_than_the_runs_are_refused_and_moved_ones_taken(
  by_detr, tmp_path
):
  workdir = by_detr.folder / "run"
  inference.load(workdir, {"detector.weights": tiny_detr.write(tmp_path / "same")})
  with pytest.raises(UserError, match=r"other features: detector\.weights was"):
    inference.load(workdir, {"detector.weights": tiny_detr.write(tmp_path / "new", 1)})
  with pytest.raises(UserError, match=r"cannot change detector\.image_size"):
    inference.load(workdir, {"detector.image_size": 64})


def test_without_a_parser_or_graphs_it_names_the_choices(sgcap, tmp_path):
  root = scenes.write(tmp_path, 3, 0)
  flags = runs.flags({"data.root": root, "data.dir": tmp_path / "data"})
  settings = {"graphs.source": "parser", "train.focus": 0, "regions.dtype": "float32"}
  flags += runs.flags(settings)
  error = sgcap("--config=coco.py", f"--workdir={tmp_path / 'run'}", *flags, fails=True)
  for choice in ("graphs.parser=", "graphs.root=", "source=spatial", "source=none"):
    assert choice in error
  assert [path.name for path in tmp_path.iterdir()] == ["sgcap_scenes"]
