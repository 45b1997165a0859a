"""A parser learns from no image that its captioner holds out."""

import json
import shutil

import numpy as np
import pytest
import runs
from etils.epath import Path

from sgcap_jax import UserError, data, experiment
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.parsing.corpus import Corpus
from sgcap_jax._pipeline.runs import image_hashes
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._images.joining import Join


@pytest.fixture
def root(tmp_path):
  """Graphs and photographs without COCO's ids."""
  root = scenes.write(tmp_path, 60, 0)
  entries = runs.read(root / "image_data.json")
  (root / "image_data.json").write_text(
    json.dumps([x | {"coco_id": None} for x in entries])
  )
  return root


def splits(root, held_out=(), seen=None):
  config = configs.override(configs.from_file("parser.py:labels"), {"data.root": root})
  found = Corpus(
    ParserSettings.read(config), None, held_out, seen=seen
  )._contents.splits
  return {name: {x.image_id: x.stem for x in images} for name, images in found.items()}


def photo(root, stem):
  (path,) = (root / "images").glob(f"{stem}.*")
  return path


@pytest.mark.parametrize("shown_by", ["name", "id", "content", "nothing"])
def test_a_held_out_image_is_known_by_any_mark(root, tmp_path, shown_by):
  whole = splits(root)
  image_id, stem = next(iter(whole["train"].items()))
  name = f"{stem.upper()}.jpg" if shown_by == "name" else "mine.png"
  (own := tmp_path / "own").mkdir()
  if shown_by == "content":
    shutil.copy(photo(root, stem), own / name)
  image = {"file_name": name, "coco_id": "", "split": "test"}
  images = {image_id if shown_by == "id" else "mine": image}
  (marks,) = image_hashes.identify_captioned(images, Path(own), Path(tmp_path)).values()
  lost = whole["train"].keys() - splits(root, marks)["train"].keys()
  assert lost == (set() if shown_by == "nothing" else {image_id})


def test_copies_share_a_parsers_hashed_split(root):
  whole = splits(root)
  (a, first), (b, second) = (next(iter(whole[x].items())) for x in ("train", "test"))
  shutil.copy(photo(root, first), photo(root, second))
  assert any({a, b} <= ids.keys() for ids in splits(root).values())


def test_on_other_data_a_parser_is_not_tested_on_what_it_saw(root):
  whole = splits(root)["test"]
  image_id = next(iter(whole))
  assert splits(root, seen={"test": [f"name {image_id}"]})[
    "test"
  ].keys() == whole.keys() - {image_id}


def test_a_bare_number_is_not_a_name_of_cocos():
  join = Join({"7": {"file_name": "000000000007.jpg", "coco_id": "7", "imgid": ""}})
  assert join.lookup({"file_name": "7.jpg"}) == {}
  assert join.lookup({"file_name": "a/000000000007.jpg"}) == {"file_name": "7"}


def test_a_parser_learns_from_json_lines_with_their_photographs(root, tmp_path):
  graphs = list(data.read_graphs(root).values())[:20]
  (own := tmp_path / "own" / "shots").mkdir(parents=True)
  rows = []
  for n, (graph, file) in enumerate(
    zip(graphs, sorted(root.glob("images/*")), strict=False)
  ):
    shutil.copy(file, own / f"{n}.png")
    objects = [
      dict(label=x, box=box)
      for x, box in zip(graph.labels, graph.boxes.tolist(), strict=True)
    ]
    pairs = zip(graph.pairs.tolist(), graph.predicates, strict=True)
    relations = [dict(subject=s, predicate=name, object=o) for (s, o), name in pairs]
    rows.append(dict(file_name=f"shots/{n}.png", objects=objects, relations=relations))

  def prepare():
    for split, part in dict(train=rows[:12], val=rows[12:16], test=rows[16:]).items():
      (own.parent / f"{split}.jsonl").write_text("\n".join(map(json.dumps, part)))
    settings = {"data.source": "files", "data.root": own.parent}
    return experiment.prepare("parser.py:scenes", settings)

  prepared = prepare()
  assert [len(prepared.dataset(x)) for x in ("train", "val", "test")] == [12, 4, 4]
  batch = prepared.dataset("test").load(np.arange(1))
  assert (
    batch.graph.object_mask.sum() == len(graphs[16].labels) and batch.pixels.std() > 0
  )
  assert set(prepared.predicates) == {
    x for graph in graphs[:12] for x in graph.predicates
  }
  for item in (item for row in rows for item in row["objects"]):
    del item["box"]
  with pytest.raises(UserError, match="need boxes"):
    prepare().summary()
