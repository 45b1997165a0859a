"""`sgcap caption` with --format, --out and --prefix, and the text that it writes."""

import json
import shutil

import own_photos
import pytest
import runs

from sgcap_jax import UserError, data, experiment, inference, main

NAMES = dict(
  red="top.png", green="sub/twin.png", blue="sub/twin.bmp", yellow="sub/deep/v1.2.png"
)


@pytest.fixture
def album(own_run, tmp_path):
  """Subfolders, two photographs of one stem, and one with a caption of the user's."""
  (root := tmp_path / "album" / "sub" / "deep").mkdir(parents=True)
  root = root.parents[1]
  for colour, name in (*NAMES.items(), ("red", "mine.png")):
    shutil.copy(
      next(x for x, text in own_run.captions.items() if colour in text), root / name
    )
  (root / "mine.txt").write_text("My own words.")
  return root


@pytest.fixture
def caption(sgcap, own_run):
  def run(*arguments, fails=False):
    sgcap("caption", f"--workdir={own_run.workdir}", *arguments, fails=fails)
    return [json.loads(line) for line in sgcap.out.splitlines()]

  return run


def texts(prefix=""):
  return {name: [f"{prefix}A {x} disc lies on paper."] for x, name in NAMES.items()}


def read_back(root):
  return {x.file_name: x.captions for x in data.read_captions(root)}


def test_texts_beside_the_photographs_are_read_back(caption, sgcap, album):
  before = runs.contents(album)
  lines = caption(album, "--format=txt", "--prefix=sks,")
  assert read_back(album) == texts("sks, ") | {"mine.png": ["My own words."]}
  assert lines[0] == {
    "file": str(album / "mine.png"),
    "passed_over": str(album / "mine.txt"),
  }
  assert "1 of 5" in sgcap.err and (album / "sub/deep/v1.2.txt").exists()
  after = runs.contents(album)
  assert before.items() <= after.items() and len(after) == len(before) + 4
  (album / "top.txt").unlink()
  assert ["saved_in" in x for x in caption(album, "--format=txt")].count(True) == 1


def test_out_mirrors_the_subfolders_and_copies_nothing(caption, album, tmp_path):
  before, out = runs.contents(album), tmp_path / "out"
  caption(album, "--format=txt", f"--out={out}")
  written = {str(path.relative_to(out)) for path in runs.contents(out)}
  twins = {"sub/twin.png.txt", "sub/twin.bmp.txt"}
  assert written == {"top.txt", "mine.txt", "sub/deep/v1.2.txt", *twins}
  assert runs.contents(album) == before


@pytest.mark.parametrize("format", ["txt", "jsonl", "metadata"])
def test_another_photograph_of_the_same_name_is_not_passed_over(
  caption, sgcap, album, tmp_path, format
):
  flags = f"--format={format}", f"--out={tmp_path}/out"
  caption(album, *flags)
  before, moved = runs.contents(tmp_path / "out"), album.rename(tmp_path / "moved")
  assert all("passed_over" in line for line in caption(moved, *flags))
  (moved / "top.png").unlink()
  name = "TOP.PNG" if format == "txt" else "top.png"  # Both would get top.txt.
  shutil.copy(moved / "sub/twin.png", moved / name)
  assert not caption(moved, *flags, fails=True)
  assert "other photographs" in sgcap.err and name in sgcap.err
  assert runs.contents(tmp_path / "out") == before


def test_two_graphs_of_a_photograph_cannot_be_saved(caption, sgcap, album, tmp_path):
  line = json.dumps({"file": str(album / "top.png"), "objects": ["disc"]})
  (file := tmp_path / "graphs.jsonl").write_text(f"{line}\n{line}\n")
  caption(f"--graphs={file}", f"--out={tmp_path}/out", fails=True)
  assert "several graphs of one photograph" in sgcap.err


@pytest.mark.parametrize("paths", [["."], ["top.png", "sub"], ["../album"]])
def test_relative_paths_are_mirrored_alike(caption, album, monkeypatch, paths):
  monkeypatch.chdir(album)
  caption(*paths, "--format=metadata", "--out=../out")
  lines = (album.parent / "out/metadata.jsonl").read_text().splitlines()
  assert {json.loads(x)["file_name"] for x in lines} >= {*NAMES.values()}


def test_one_photograph_inside_out_gets_its_text_beside_it(caption, album):
  caption(album / "sub/twin.png", "--format=txt", f"--out={album}")
  assert (album / "sub/twin.png.txt").read_text() == "A green disc lies on paper.\n"


@pytest.mark.parametrize(
  "format, name", [("metadata", "metadata"), ("jsonl", "captions")]
)
def test_a_table_goes_on_and_keeps_its_lines(caption, album, format, name):
  flags, file = (f"--format={format}", f"--out={album}"), album / f"{name}.jsonl"
  caption(album / "sub", *flags)
  file.write_bytes(edited := file.read_bytes().replace(b"blue", b"navy").rstrip())
  (album / "broken.jpg").write_text("No picture.")
  lines = caption(album, *flags, fails=True)
  assert [x["file"] for x in lines if "error" in x] == [str(album / "broken.jpg")]
  assert (
    file.read_bytes().startswith(edited) and len(file.read_text().splitlines()) == 5
  )
  captions = read_back(album)
  assert captions.keys() == {*NAMES.values(), "mine.png"}
  assert "navy" in captions["sub/twin.bmp"][0]
  assert format == "jsonl" or captions["top.png"] == texts()["top.png"]


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_a_table_of_the_users_is_left_alone(caption, sgcap, album, name):
  (album / name).write_text('{"file_name": "top.png", "label": 3}\n')
  before = runs.contents(album)
  caption(album, "--format=metadata", fails=True)
  assert name in sgcap.err and runs.contents(album) == before


def test_datasets_loads_the_metadata_as_an_image_folder(
  caption, album, tmp_path, monkeypatch
):
  datasets = pytest.importorskip("datasets")
  monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
  caption(album, "--format=metadata")
  options = dict(data_dir=str(album), cache_dir=str(tmp_path / "cache"), split="train")
  rows = datasets.load_dataset("imagefolder", **options)
  colours = {(255, 0, 0): "red", (0, 128, 0): "green", (0, 0, 255): "blue"}
  assert len(rows) == 5
  for row in rows:
    assert colours.get(row["image"].getpixel((24, 24)), "yellow") in row["text"]


@pytest.mark.usefixtures("lengthy")
def test_a_run_and_its_export_write_names_as_they_were_taught(tmp_path):
  photos = own_photos.write(tmp_path / "photos", "A {} dog in New York.")
  assert main.main(own_photos.command(tmp_path / "photos", tmp_path / "run")) == 0
  experiment.export(tmp_path / "run", tmp_path / "model")
  photo = next(iter(photos))
  for folder in (tmp_path / "run", tmp_path / "model"):
    described = inference.load(folder)(photo, count=2)
    assert described.text == described.captions[0]["text"] == "A red dog in New York."
    assert described.caption == "a red dog in new york"
  runs.edit(folder / "spelling.json", lambda tables: tables.update(ending="!"))
  with pytest.raises(UserError, match=r"spelling\.json is not what"):
    inference.load(folder)(photo)
