"""An export, on disk and by its name on a stand-in for Hugging Face."""

import json
import shutil

import numpy as np
import own_photos
import pytest
import runs
from huggingface_hub import ModelCard
from stand_ins import hub

from sgcap_jax import UserError, experiment, inference, main
from sgcap_jax._pipeline import export
from sgcap_jax._pipeline.photos.captioner import Describer
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs import ancestry, exports
from sgcap_jax._pipeline.runs.workdir import GRAPH_INDEX
from sgcap_jax.data._graphs import retrieval

SETTINGS = own_photos.CHEAP | {
  "graphs.source": "captions",
  "model.encoder.hidden": 8,
  "model.encoder.layers": 1,
  "vectors.width": 8,
  "train.cross_entropy.epochs": 30,
  "train.cross_entropy.validate_every": 30,
  "train.skip_padding": True,  # This is the default on a CPU.
}
FIRST, SECOND = "1" * 40, "2" * 40


def size(folder):
  return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())


def described(model, home):
  return inference.load(model)(sorted((home / "owner").glob("*.png")), count=2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, lengthy):
  """The export, and what its workdir gave. That and the prepared data are deleted."""
  home = tmp_path_factory.mktemp("export")
  own_photos.write(home / "owner")
  settings = SETTINGS | {"data.dir": home / "data"}
  assert main.main(own_photos.command(home / "owner", home / "run", settings)) == 0
  assert main.main(["export", f"--workdir={home}/run", f"--out={home}/model"]) == 0
  scores = runs.read(home / "run/results/test/scores.json")
  found = described(home / "run", home), scores
  shutil.rmtree(home / "data")
  (home / "run").rename(home / "moved")
  return home, *found


@pytest.fixture
def home(trained):
  return trained[0]


@pytest.fixture
def model(home, tmp_path):
  return shutil.copytree(home / "model", tmp_path / "model")


def test_it_gives_the_workdirs_captions_and_graphs(trained, model):
  home, expected, *_ = trained
  assert described(model, home) == expected
  assert inference.load_parser(model)(home / "owner/shot0.png") == {
    "objects": expected[0].objects,
    "triples": expected[0].triples,
  }


def test_it_holds_nothing_of_its_owner(home, model):
  for file in model.iterdir():
    for private in (str(home), "owner/", "shot1", "captions.csv", "disc lies on"):
      assert private.encode() not in file.read_bytes(), (file, private)


def test_the_card_has_the_scores_and_accounts_for_each_file(trained, model):
  found = ModelCard((model / "README.md").read_text())
  assert found.data.pipeline_tag == "image-to-text"
  assert f"| {trained[2]['CIDEr']:.3f} |" in found.text
  for name in {x.name for x in model.iterdir() if x.suffix != ".md"}:
    is_settings = name in ("config.json", "data.json", "export.json")
    assert (f"`{name}`" in found.text) != is_settings


def test_a_local_network_keeps_only_its_name_and_a_needed_path_is_refused(tmp_path):
  settings = {"regions.backbone": tmp_path, "graphs.source": "spatial"}
  config = resolve.without_data(experiment.load_config("coco.py", settings))
  config = export._without_paths(config)
  text = export._card(
    config, [], experiment.Checkpoint("self_critical", 1, 0), {}, None
  )
  assert f"`./{tmp_path.name}`" in text and "--config.regions.backbone=WEIGHTS" in text
  assert "`facebook/detr-resnet-50`" in text  # It runs that, and is no fine-tune of it.
  assert ModelCard(text).data.base_model is None
  config.model.table = "/home/me/table.npy"
  with pytest.raises(UserError, match=r"model\.table is /home"):
    export._without_paths(config)


@pytest.mark.parametrize(
  ("name", "old", "new", "message"),
  [
    ("export.json", b'"format_version": 2', b'"format_version": 3', "a newer sgcap"),
    ("export.json", b'"config.json"', b'"../config.json"', "not as a run wrote"),
    ("model.safetensors", b"\0\0\0", b"\0\0\1", "is damaged"),
    ("vocabulary.json", b"disc", b"disk", "it was edited"),
    ("config.json", b'"hidden": 32', b'"hidden": 16', "model.hidden was 32"),
    ("config.json", b"sgcap_jax.models:CombinedCaptioner", b"os:system", "not run"),
    ("data.json", b'"seal": {', b'"seal": null, "keeps": {', "has no checksums"),
    ("word_vectors.npz", None, None, "is missing"),
  ],
)
def test_a_damaged_newer_or_hostile_one_is_refused_by_name(
  model, name, old, new, message
):
  contents = (file := model / name).read_bytes()
  file.write_bytes(contents.replace(old, new, 1)) if old else file.unlink()
  with pytest.raises(UserError, match=message) as caught:
    inference.load(model)
  assert str(file) in str(caught.value)


def test_nothing_is_written_over(home, model, sgcap, tmp_path):
  (model / "README.md").write_text("My own card.")
  before = size(model)
  command = "export", f"--workdir={home / 'moved'}"
  assert "already holds" in sgcap(*command, f"--out={model}", fails=True)
  assert "is a file" in sgcap(*command, f"--out={model}/README.md", fails=True)
  assert "is an export" in sgcap(*own_photos.command(home / "owner", model), fails=True)
  assert "is an export" in sgcap("evaluate", f"--workdir={model}", fails=True)
  assert size(model) == before
  run = shutil.copytree(home / "moved", tmp_path / "run")
  (run / "graph_index.safetensors").unlink()
  out = tmp_path / "out"
  assert "missing" in sgcap("export", f"--workdir={run}", f"--out={out}", fails=True)
  assert not out.exists()


def contents(folder):
  return {x.name: x.read_bytes() for x in folder.iterdir()}


@pytest.mark.parametrize("written", [0, 3, 8, 9])
def test_a_killed_export_completes(home, tmp_path, written):
  whole = contents(home / "model")
  for name in sorted(whole, key="export.json".__eq__)[:written]:
    (tmp_path / name).write_bytes(whole[name])
  (tmp_path / f".{'0' * 32}.partial.safetensors").write_bytes(b"cut sho")
  (tmp_path / ".gitattributes").write_bytes(b"mine")
  experiment.export(home / "moved", tmp_path)
  assert contents(tmp_path) == whole | {".gitattributes": b"mine"}


@pytest.mark.parametrize("name", ["config.json", "README.md", "notes.txt", "parser"])
def test_a_users_file_beside_a_killed_export_is_kept(home, tmp_path, name):
  shutil.copy(home / "model/model.safetensors", tmp_path)
  (tmp_path / name).write_text("mine")
  before = contents(tmp_path)
  with pytest.raises(UserError, match=f"already holds {name}. Name"):
    experiment.export(home / "moved", tmp_path)
  assert contents(tmp_path) == before


def as_child(home, folder, parent):
  """A copy of the run, whose settings say that it started from `parent`."""
  shutil.copytree(home / "moved", folder)
  config = runs.read(folder / "config.json")
  config["train"]["init_from"] = str(parent)
  runs.write(folder / "config.json", config)
  return exports.model_in(folder)


def exported_card(run, out):
  experiment.export(run.path, out)
  assert not any(str(out.parent).encode() in x for x in contents(out).values())
  return ModelCard((out / "README.md").read_text())


def test_the_card_names_ancestors_whose_folders_are_gone(home, tmp_path):
  cached = tmp_path / "hub/models--lab--red-discs/snapshots" / FIRST
  shutil.copytree(home / "model", cached)
  ancestry.record(parent := as_child(home, tmp_path / "private", cached), str(cached))
  experiment.export(parent.path, shared := tmp_path / "handed over")
  ancestry.record(child := as_child(home, tmp_path / "child", shared), str(shared))
  for folder in (cached, parent.path, shared):
    shutil.rmtree(folder)
  found = exported_card(child, tmp_path / "out")
  assert "1. `handed over`, which was trained on its owner's" in found.text
  assert f"2. `lab/red-discs@{FIRST}`, which" in found.text
  assert found.data.base_model == "lab/red-discs"
  assert "`ancestors.json`" in found.text and "| val |" in found.text


def test_ancestors_that_were_not_recorded_are_followed_while_they_exist(home, tmp_path):
  parent = as_child(home, tmp_path / "private", tmp_path / "gone")
  child = as_child(home, tmp_path / "child", parent.path)
  found = exported_card(child, tmp_path / "out")
  assert "1. `private`, which" in found.text and "2. `gone`, whose data" in found.text
  assert found.data.base_model is None


def test_a_parents_rows_in_a_stored_index_are_not_exported(home, tmp_path, monkeypatch):
  child = as_child(home, tmp_path / "child", tmp_path / "private")
  index = child.graph_index()
  assert len(index.features) == child.frequencies().images
  secret = retrieval.stated(["An aardvark under a turbine."])
  rows = [(x, retrieval.stated(["A disc."])) for x in index.features]
  mixed = index.build(index.settings, [*rows, (np.ones_like(rows[0][0]), secret)])
  with monkeypatch.context() as patched:
    patched.setattr(type(child), "graph_index", lambda self: mixed)
    found = exported_card(child, tmp_path / "out")
  assert (tmp_path / "out" / GRAPH_INDEX).read_bytes() == (
    index.build(index.settings, rows).to_bytes()
  )
  graph = inference.load_parser(tmp_path / "out")(home / "owner/shot0.png")
  assert [x["label"] for x in graph["objects"]] == ["disc"]
  assert "no scores of the model as it is here" in found.text


@pytest.fixture
def requests(home, model, tmp_path, monkeypatch):
  """`lab/discs`, whose main branch has moved on to a newer format."""
  manifest = runs.read(model / "export.json") | {"format_version": 3}
  runs.write(model / "export.json", manifest)
  commits = {FIRST: home / "model", SECOND: model}
  with hub.serving({"lab/discs": commits}, {"main": SECOND, "v1": FIRST}) as (
    url,
    seen,
  ):
    hub.direct_client(monkeypatch, url, tmp_path / "hub")
    monkeypatch.chdir(tmp_path)
    yield seen


def test_it_loads_by_name_and_revision(trained, requests, sgcap):
  home, expected, *_ = trained
  line = sgcap("caption", "--workdir=lab/discs@v1", home / "owner/shot0.png")
  assert line["caption"] == expected[0].caption and FIRST in sgcap.err
  first, *rest = dict.fromkeys(x for x in requests if "/resolve/" in x)
  assert first.endswith("v1/export.json") and all(FIRST in x for x in rest)
  for name, message in {
    "lab/discs": "a newer sgcap_jax",
    "lab/discs@v9": "not available on Hugging Face",
    "lab/disks": "not available on Hugging Face",
  }.items():
    with pytest.raises(UserError, match=message):
      inference.load(name)


def test_a_mistyped_path_is_not_looked_up(requests):
  for name in ("runs/coco_smal", "model/typo", "./lab/discs", "typo"):
    with pytest.raises(UserError, match="is not the workdir"):
      inference.load(name)
  assert not requests


@pytest.mark.usefixtures("lengthy")
def test_it_starts_a_run_that_resumes_without_the_hub(
  trained, requests, sgcap, tmp_path
):
  own_photos.write(tmp_path / "mine", first=20)
  settings = own_photos.FINE_TUNING | {"train.init_from": "lab/discs@v1"}
  settings |= {
    "train.cross_entropy.epochs": 1,
    "train.cross_entropy.learning_rate": 1e-9,
  }
  command = own_photos.command(tmp_path / "mine", tmp_path / "run", settings)
  sgcap(*command)
  found = described(tmp_path / "run", trained[0])
  assert [x.caption for x in found] == [x.caption for x in trained[1]]
  assert json.loads((tmp_path / "run/trained_on.json").read_text())["ancestors"]
  (parent,) = runs.read(tmp_path / "run/ancestors.json")
  assert (parent["name"], parent["commit"]) == ("lab/discs", FIRST)
  requests.clear()
  sgcap(*command)
  assert not requests


def test_a_large_folder_is_captioned_in_batches_around_its_bad_files(
  trained, sgcap, tmp_path, monkeypatch
):
  home, expected, *_ = trained
  photos, sizes = sorted((home / "owner").glob("*.png")), []
  bad = {0, 15, *range(16, 32), 40, 69}
  for i in range(70):
    contents = photos[i % 12].read_bytes()
    (tmp_path / f"{i:02}.png").write_bytes(contents[: 60 if i in bad else None])
  describe = Describer.describe

  def counted(self, loaded, *args, **kwargs):
    sizes.append(len(loaded))
    return describe(self, loaded, *args, **kwargs)

  monkeypatch.setattr(Describer, "describe", counted)
  error = sgcap("caption", f"--workdir={home / 'model'}", tmp_path, fails=True)
  assert "20 of 70 paths" in error and "70/70" in error
  lines = [*map(json.loads, sgcap.out.splitlines())]
  assert [x["file"] for x in lines] == [
    str(tmp_path / f"{i:02}.png") for i in range(70)
  ]
  assert [x.get("caption") for x in lines] == [
    None if i in bad else expected[i % 12].caption for i in range(70)
  ]
  assert sum(sizes) == 50 and len(sizes) <= 4
