"""`read_captions` and `read_graphs`, which need no config."""

import json
import re
from pathlib import Path

import pytest
import writers
from PIL import Image

from sgcap_jax import UserError, data
from sgcap_jax.data._captions import caption_formats
from sgcap_jax.data._records import CaptionedImage


def photos(folder, *names):
  for name in names:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 6)).save(folder / name)


def summary(examples):
  return [(x.file_name, x.captions, x.split, x.path) for x in examples]


def test_captions_are_read_with_their_splits_and_photographs(tmp_path):
  photos(tmp_path, "images/a.jpg", "images/c.jpg")
  (tmp_path / "train.csv").write_text(
    "image,caption\na.jpg,One.\na.jpg,Two.\nb.jpg,B\n"
  )
  (tmp_path / "val.csv").write_text("image,caption\nc.jpg,Three.\n")
  before = sorted(tmp_path.rglob("*"))
  expected = [
    ("a.jpg", ["One.", "Two."], "train", tmp_path / "images/a.jpg"),
    ("b.jpg", ["B"], "train", None),
    ("c.jpg", ["Three."], "val", tmp_path / "images/c.jpg"),
  ]
  assert summary(data.read_captions(tmp_path)) == expected
  assert summary(data.read_captions(str(tmp_path / "train.csv"))) == expected[:2]
  assert summary(data.read_captions(tmp_path / "val.csv")) == expected[2:]
  assert sorted(tmp_path.rglob("*")) == before


def test_a_file_in_annotations_finds_the_photographs_above_it(tmp_path):
  photos(tmp_path, f"val2014/{(name := 'COCO_val2014_000000000042.jpg')}")
  content = {
    "images": [{"id": 42, "file_name": name, "width": 8, "height": 6}],
    "annotations": [{"image_id": 42, "caption": "A dog."}],
  }
  (file := tmp_path / "annotations/captions_val2014.json").parent.mkdir()
  file.write_text(json.dumps(content))
  (found,) = data.read_captions(file)
  assert (found.image_id, found.split, found.size) == ("42", "val", [8, 6])
  assert found.path == tmp_path / "val2014" / name


def test_bad_files_name_remedies_in_python(tmp_path, caplog):
  for read in (data.read_captions, data.read_graphs):
    with pytest.raises(UserError, match="does not exist"):
      read(tmp_path / "absent")
    with pytest.raises(UserError) as error:
      read(tmp_path)
    assert not re.search(r"--config|graphs\.(files|source)", str(error.value))
  good = '{"file_name": "a.jpg", "caption": "A dog.", "triples": "dog, on, sofa"}\n'
  (file := tmp_path / "captions.jsonl").write_text(good + "{\n")
  with pytest.raises(UserError, match=r"line 2.*: skip_bad=True"):
    data.read_captions(file)
  (found,) = data.read_captions(file, skip_bad=True)
  assert found.graph.triples() == [("dog", "on", "sofa")]


@pytest.mark.parametrize("write", writers.GRAPHS)
def test_each_format_of_graphs_is_matched_to_the_captions(tmp_path, write):
  images = writers.invent(0)
  examples = data.read_captions(writers.coco(tmp_path, images))
  graphs = data.read_graphs(write(tmp_path / "graphs", images), examples)
  assert {image_id: graph.triples() for image_id, graph in graphs.items()} == {
    str(x["id"]): [(x["labels"][s], p, x["labels"][o]) for s, p, o in x["relations"]]
    for x in images
  }


def test_a_new_format_of_captions_needs_only_its_row(tmp_path, monkeypatch):
  def read(source, issues):
    name, caption = source.path.read_bytes().decode().split("\0")
    return [CaptionedImage(name, name, [caption], str(source.path))]

  row = caption_formats.Format(lambda source: source.suffix == ".own", read, (".own",))
  monkeypatch.setattr(
    caption_formats, "FORMATS", {"own": row} | caption_formats.FORMATS
  )
  (tmp_path / "mine.own").write_text("a.jpg\0A dog.")
  assert summary(data.read_captions(tmp_path)) == [("a.jpg", ["A dog."], "train", None)]


def test_the_documented_examples_run(tmp_path, monkeypatch):
  photos(tmp_path, "photos/a.jpg", "photos/b.jpg")
  (tmp_path / "photos/captions.csv").write_text("image,caption\na.jpg,A\nb.jpg,B\n")
  graph = {
    "objects": [{"label": "dog"}, {"label": "sofa"}],
    "relations": [{"subject": 0, "predicate": "on", "object": 1}],
  }
  lines = [json.dumps({"file_name": f"{name}.jpg"} | graph) for name in "ab"]
  (tmp_path / "graphs.jsonl").write_text("\n".join(lines))
  page = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
  monkeypatch.chdir(tmp_path)
  exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], {})
  assert data.read_graphs("graphs.jsonl")["a.jpg"].triples() == [("dog", "on", "sofa")]
