"""Which files a drawing, a report or new scores may take the place of."""

import shutil

import pytest
import runs
from etils.epath import Path
from own_photos import CHEAP, command
from PIL import Image, PngImagePlugin

from sgcap_jax import UserError, experiment, inference
from sgcap_jax._pipeline.runs.outputs import Album
from sgcap_jax._runtime import hosts
from sgcap_jax.data._images import photo_files


def draw(folder, owner, by="", width=4):
  """One command, for the photograph cat.png of this owner, in the owner's colour."""
  photograph = Path(folder, owner, "cat.png")
  photograph.parent.mkdir(exist_ok=True)
  Image.new("RGB", (4, 4), owner).save(photograph)
  picture = Image.new("RGB", (width, 4), owner)
  return Album(Path(folder, "drawn"), [photograph], by).add(photograph, picture)


def test_a_drawing_replaces_only_that_of_the_same_photograph_and_captioner(tmp_path):
  commands = [("red", ""), ("blue", ""), ("blue", ""), ("red", ""), ("red", "other")]
  paths = [draw(tmp_path, *x, width) for width, x in enumerate(commands, 5)]
  stems = [path.name.removesuffix(".graph.png") for path in paths]
  assert stems == ["cat", "cat-2", "cat-2", "cat", "cat-3"]
  colours = [Image.open(path).getpixel((0, 0)) for path in paths[:2]]
  assert colours == [(255, 0, 0), (0, 0, 255)]
  assert [Image.open(path).width for path in paths[:2]] == [8, 7]
  assert not any(x in paths[-1].read_bytes() for x in (b"other", bytes(tmp_path)))


def test_another_captioners_identical_drawing_gets_no_second_file(tmp_path):
  assert draw(tmp_path, "red") == draw(tmp_path, "red", "other")


def test_a_users_files_and_edits_are_kept(tmp_path):
  edited, text = Image.open(first := draw(tmp_path, "red")), PngImagePlugin.PngInfo()
  for key, value in edited.info.items():
    text.add_text(key, value)
  edited.putpixel((0, 0), (1, 2, 3))
  edited.save(first, pnginfo=text)
  Image.new("RGB", (4, 4), "green").save(first.with_name("cat-2.graph.png"))
  first.with_name("CAT-3.graph.png").write_text("notes")
  before = {path: path.read_bytes() for path in first.parent.iterdir()}
  assert draw(tmp_path, "red").name == "cat-4.graph.png"
  assert {path: path.read_bytes() for path in before} == before


def test_an_svg_replaces_only_our_unedited_one(tmp_path):
  Image.new("RGB", (4, 4)).save(photo := Path(tmp_path, "cat.png"))

  def add():
    return Album(Path(tmp_path), [photo]).add(photo, "<svg>é</svg>\n")

  first = add()
  assert first == add() and first.name == "cat.graph.svg"
  first.write_bytes(first.read_bytes().replace(b"<svg>", b"<svg >"))
  assert add().name == "cat-2.graph.svg"
  assert photo_files.expand(Path(tmp_path)) == [photo]


def test_a_report_replaces_only_its_own_page(sgcap, own_workdir, tmp_path):
  arguments = "report", f"--workdir={own_workdir}", f"--out={tmp_path}/page.html"
  assert sgcap(*arguments) == sgcap(*arguments)
  assert "page.html exists" in sgcap(*arguments, "--split=val", fails=True)
  (tmp_path / "page.html").write_text("mine")
  assert "page.html exists" in sgcap(*arguments, fails=True)
  assert (tmp_path / "page.html").read_text() == "mine"


@pytest.mark.usefixtures("lengthy")
def test_a_report_refuses_a_users_file_before_its_work(own_workdir, tmp_path):
  (page := tmp_path / "page.html").write_text("mine")
  with pytest.raises(UserError, match=r"page\.html exists"):
    experiment.report(own_workdir, page, settings={"data.root": tmp_path / "nowhere"})


@pytest.mark.usefixtures("lengthy")
def test_one_host_may_export_and_load_alone(own_workdir, tmp_path, monkeypatch):
  monkeypatch.setattr(hosts, "gather", lambda _: pytest.fail("It waits for all hosts."))
  experiment.export(own_workdir, tmp_path / "model")
  assert inference.load(tmp_path / "model").vocabulary.words


@pytest.mark.usefixtures("lengthy")
def test_a_new_model_never_gets_an_old_ones_scores(sgcap, own_root, tmp_path):
  arguments = command(own_root, tmp_path / "run", CHEAP | {"train.max_steps": 1})
  old = sgcap(*arguments)
  shutil.rmtree(tmp_path / "run/checkpoints")
  new = sgcap(*arguments, "--config.seed=1")
  assert "is missing" in sgcap.err and new["checkpoint"] == old["checkpoint"]
  assert new["weights"] != old["weights"]
  assert [*map(runs.read, tmp_path.glob("run/results/earlier/test-*/scores.json"))] == [
    old
  ]


@pytest.mark.usefixtures("lengthy")
def test_training_longer_keeps_the_earlier_results(sgcap, own_root, own_workdir):
  before = (own_workdir / "results/test/scores.json").read_bytes()
  scores = sgcap(
    *command(own_root, own_workdir, CHEAP | {"train.cross_entropy.epochs": 151})
  )
  assert scores == runs.read(own_workdir / "results/test/scores.json")
  (kept,) = own_workdir.glob("results/earlier/test-*/scores.json")
  assert scores["checkpoint"]["step"] == 302 and kept.read_bytes() == before


def test_scores_that_cannot_be_saved_are_printed(sgcap, own_workdir):
  expected = runs.read(own_workdir / "results/test/scores.json")
  shutil.rmtree(own_workdir / "results")
  (own_workdir / "results").touch()  # Permissions would not stop root.
  assert sgcap("evaluate", f"--workdir={own_workdir}") == expected
  assert "printed, but not saved" in sgcap.err
