"""An export, on disk and by its name on a stand-in for Hugging Face."""

import json
import shutil

import own_photos
import pytest
import runs
from huggingface_hub import ModelCard, constants
from stand_ins import hub

from sgcap_jax import UserError, experiment, inference, main
from sgcap_jax._pipeline.sharing import card, export

SETTINGS = own_photos.CHEAP | {
  "graphs.source": "captions",
  "model.encoder.hidden": 8,
  "model.encoder.layers": 1,
  "vectors.width": 8,
  "train.cross_entropy.epochs": 30,
  "train.cross_entropy.validate_every": 30,
  "train.self_critical.epochs": 0,
}
FIRST, SECOND = "1" * 40, "2" * 40


def size(folder):
  return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())


def described(model, home):
  return inference.load(model)(sorted((home / "owner").glob("*.png")), count=2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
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
  config = export._without_paths(experiment.load_config("coco.py", settings))
  text = card.render(config, [], experiment.Checkpoint("self_critical", 1, 0), {}, None)
  assert f"`./{tmp_path.name}`" in text and "--config.regions.backbone=WEIGHTS" in text
  assert ModelCard(text).data.base_model == ["facebook/detr-resnet-50"]
  config.model.table = "/home/me/table.npy"
  with pytest.raises(UserError, match=r"model\.table is /home"):
    export._without_paths(config)


@pytest.mark.parametrize(
  ("name", "old", "new", "message"),
  [
    ("export.json", b'"format_version": 1', b'"format_version": 2', "a newer sgcap"),
    ("export.json", b'"config.json"', b'"../config.json"', "not as a run wrote"),
    ("model.safetensors", b"\0\0\0", b"\0\0\1", "is damaged"),
    ("vocabulary.json", b"disc", b"disk", "it was edited"),
    ("config.json", b'"hidden": 32', b'"hidden": 16', "model.hidden was 32"),
    ("config.json", b"sgcap_jax.models:CombinedCaptioner", b"os:system", "not run"),
    ("data.json", b'"seal": {', b'"seal": null, "keeps": {', "lost its seal"),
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
  assert not list(out.iterdir())


@pytest.fixture
def requests(home, model, tmp_path, monkeypatch):
  """`lab/discs`, whose main branch has moved on to a newer format."""
  manifest = runs.read(model / "export.json") | {"format_version": 2}
  runs.write(model / "export.json", manifest)
  commits = {FIRST: home / "model", SECOND: model}
  with hub.serving("lab/discs", commits, {"main": SECOND, "v1": FIRST}) as (url, seen):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "for the stand-in")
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
    "lab/discs@v9": "not to be had from Hugging Face",
    "lab/disks": "not to be had from Hugging Face",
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
  settings = {"train.init_from": "lab/discs@v1", "evaluate.metrics": "CIDEr"}
  settings |= {"train.self_critical.epochs": 0, "train.cross_entropy.epochs": 1}
  settings |= {"train.cross_entropy.learning_rate": 1e-9}
  command = own_photos.command(tmp_path / "mine", tmp_path / "run", settings)
  sgcap(*command)
  found = described(tmp_path / "run", trained[0])
  assert [x.caption for x in found] == [x.caption for x in trained[1]]
  assert json.loads((tmp_path / "run/trained_on.json").read_text())["ancestors"]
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
  describe = inference.PhotoCaptioner._describe

  def counted(self, loaded, *args, **kwargs):
    sizes.append(len(loaded))
    return describe(self, loaded, *args, **kwargs)

  monkeypatch.setattr(inference.PhotoCaptioner, "_describe", counted)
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
