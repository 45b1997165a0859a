"""One graph in every format, and what is particular to each."""

import collections
import json
import os

import numpy as np
import pytest
import runs
import writers
from etils.epath import Path

from sgcap_jax import UserError
from sgcap_jax.data._graphs import annotations, graph_files
from sgcap_jax.data._io import arrays, names
from sgcap_jax.data._io.issues import DataIssues

SKIP = {"data.skip_bad": True}


@pytest.fixture
def images(tmp_path):
  writers.coco(tmp_path, found := writers.invent(0))
  return found


def edit(path, change):
  content = runs.read(path)
  change(content)
  runs.write(path, content)


@pytest.mark.parametrize("write", writers.GRAPHS)
@pytest.mark.parametrize("seed", range(3))
def test_every_format_prepares_to_the_same_records(tmp_path, write, seed):
  writers.coco(tmp_path, images := writers.invent(seed, 5))
  found = writers.records(tmp_path, "graphs", write(tmp_path / "my graphs", images))
  assert list(found) == [*"12345"]
  for record, x in zip(found.values(), images, strict=True):
    boxes = np.float32(np.divide(x["boxes"], [*x["size"].values()] * 2)).tolist()
    if write in (writers.sgae, writers.triples):
      boxes = [[0, 0, 1, 1]] * len(boxes)
    relations = x["relations"]
    assert {key: np.asarray(value).tolist() for key, value in record.items()} == {
      "labels": x["labels"],
      "attributes": ["hat" if write is writers.sgae else ""] * len(boxes),
      "boxes": boxes,
      "object_scores": [1] * len(boxes),
      "pairs": [[s, o] for s, _, o in relations],
      "predicates": [p for _, p, _ in relations],
      "relation_scores": [1] * len(relations),
    }


@pytest.mark.parametrize(
  "write",
  [
    *(writers.relationships, writers.gqa, writers.msdn, writers.coco_relations),
    *(writers.vg150, writers.vrd),
  ],
)
def test_a_parser_learns_from_the_drawn_formats(tmp_path, images, write):
  files = annotations.find(write(tmp_path / "graphs", images), "graphs.root")
  found = annotations.read(files, DataIssues()).images
  expected = {str(x["id"]): x["labels"] for x in images}
  labels = {x.coco_id or names.coco_id(x.stem): x.graph.labels for x in found}
  assert labels == expected
  for image in found:
    assert image.unstated_weight == 1 and (image.graph.relation_scores == 1).all()


def test_the_triples_of_several_files_and_of_json_are_read(tmp_path):
  row = dict(file_name="a.jpg", caption="A dog.", triples=[["dog", "on", "mat"]])
  first = Path(runs.write(tmp_path / "first.json", [row]))
  assert graph_files.find(first) == graph_files.GraphFiles("table", [first])
  (second := Path(tmp_path, "second.csv")).write_text(
    'file_name,caption,triples\nb.jpg,A cat.,"cat, under, bed"\n'
  )
  files = graph_files.GraphFiles("table", [first, second])
  found = graph_files.read(files, DataIssues()).images
  assert [x.graph.labels for x in found] == [["dog", "mat"], ["cat", "bed"]]


def test_features_beside_graphs_are_not_taken_for_sgaes(tmp_path, images):
  np.save(writers.json_lines(tmp_path, images) / "1.npy", np.ones(4))
  assert graph_files.find(Path(tmp_path)).format == "JSON Lines"


def test_visual_genomes_ids_are_never_taken_for_cocos(tmp_path, images):
  (writers.gqa(tmp_path / "gqa", images) / "image_data.json").unlink()
  with pytest.raises(UserError, match=r"coco_id in an image_data\.json"):
    writers.records(tmp_path, "graphs", tmp_path / "gqa")


def test_photographs_named_by_visual_genomes_ids_are_not_cocos(tmp_path):
  images = [x | {"name": f"{x['id']:012d}.jpg"} for x in writers.invent(0)]
  writers.coco(tmp_path, images)
  renamed = [x | {"name": f"{x['genome']}.jpg"} for x in images]
  files = writers.coco_relations(tmp_path / "graphs", renamed)
  with pytest.raises(UserError, match=r"coco_id in an image_data\.json"):
    writers.records(tmp_path, "graphs", files)
  found = writers.records(tmp_path, "graphs", writers.image_data(files, images))
  assert [x["labels"] for x in found.values()] == [x["labels"] for x in images]


def test_exported_graphs_read_back_to_the_bit(sgcap, tmp_path, images):
  files = writers.benchmark(tmp_path / "graphs", images)
  scores = [1 / 3] * len(images[2]["labels"])
  edit(files / "custom_prediction.json", lambda x: x["0"].update(bbox_scores=scores))
  settings = {"data.root": tmp_path, "regions.source": "none", "graphs.source": "files"}
  flags = "prepare", "--config=coco.py", *runs.flags(settings | {"graphs.files": files})
  for _ in range(2):
    sgcap(*flags, f"--export_graphs={tmp_path / 'out.jsonl'}")
  first, again = (writers.records(tmp_path, "graphs", x) for x in (files, tmp_path))
  np.testing.assert_equal(again, first)
  (tmp_path / "out.jsonl").write_text("mine")
  error = sgcap(*flags, f"--export_graphs={tmp_path / 'out.jsonl'}", fails=True)
  assert "is not an unedited earlier output" in error
  assert (tmp_path / "out.jsonl").read_text() == "mine"


def test_the_benchmarks_triples_are_ranked_with_their_objects(tmp_path, images):
  entry = dict(
    bbox=[[0, 0, 9, 9]] * 3,
    bbox_labels=[1, 2, 3],
    bbox_scores=[0.5, 0.5, 0.125],
    rel_pairs=[[0, 2], [1, 0]],
    rel_labels=[1, 2],
    rel_scores=[1.0, 0.5],
  )
  files = writers.benchmark(tmp_path / "graphs", images)
  edit(files / "custom_prediction.json", lambda x: x.update({"0": entry}))
  found = writers.records(tmp_path, "graphs", files, **{"graphs.max_relations": 1})["3"]
  assert (found["predicates"], found["relation_scores"]) == (["on"], [0.125])


@pytest.mark.parametrize(
  ("write", "name", "change", "message"),
  [
    (
      writers.gqa,
      "val_sceneGraphs.json",
      lambda x: x["2"]["objects"].pop("11"),
      "image 2, object 10 has a relation to object 11, which is absent",
    ),
    (
      writers.msdn,
      "test.json",
      lambda x: x[0]["relationships"][0].update(obj_id=-1),
      r"entry 0 \(image 2\), relationships\[0\]: obj_id is -1",
    ),
    (
      writers.msdn,
      "test.json",
      lambda x: x[0]["objects"][0].update({"class": "cat"}),
      "'cat' is not in categories.json",
    ),
    (
      writers.benchmark,
      "custom_prediction.json",
      lambda x: x["2"]["bbox_labels"].__setitem__(0, 0),
      "image 2 .*bbox_labels has 0, not from 1 to 5",
    ),
    (
      writers.benchmark,
      "custom_prediction.json",
      lambda x: x["2"]["rel_scores"].__setitem__(0, float("nan")),
      "rel_scores holds values that are not finite",
    ),
    (
      writers.benchmark,
      "custom_prediction.json",
      lambda x: x["2"]["bbox"].__setitem__(0, [0, 0, 1333, 1333]),
      "far outside",
    ),
    (
      writers.objects_and_relationships,
      "objects.json",
      lambda x: x[2]["objects"][0].pop("w"),
      "image 2, object 10 has no 'w'",
    ),
    (
      writers.scene_graphs,
      "scene_graphs.json",
      lambda x: x[0].update(objects=[{}] * 2001),
      "image 2: 2,001 boxes; the limit is 2,000",
    ),
    (
      writers.coco_relations,
      "train/_annotations.coco.json",
      lambda x: x["rel_annotations"][0].update(object_id=99),
      r"rel_annotations\[0\]: object_id is 99, which is not an id among that image's",
    ),
    (
      writers.coco_relations,
      "train/_annotations.coco.json",
      lambda x: x["annotations"][1].update(bbox=[9, 9, -1, 5]),
      r"annotations\[1\]: bbox is .* must be \[left, top, width, height\]",
    ),
    (
      writers.vrd,
      "annotations_test.json",
      lambda x: next(iter(x.values()))[0].update(predicate=3),
      "predicate is 3, not from 0 to 2",
    ),
  ],
)
def test_a_bad_graph_is_named_or_its_image_left_out(
  tmp_path, images, write, name, change, message
):
  edit((files := write(tmp_path / "graphs", images)) / name, change)
  with pytest.raises(UserError, match=rf"{name}.*{message}.*data\.skip_bad"):
    writers.prepared(tmp_path, "graphs", files)
  found = writers.prepared(
    tmp_path, "graphs", files, **SKIP, **{"graphs.missing": "empty"}
  )
  assert sorted(x.image_id for xs in found.splits.values() for x in xs) == ["2", "3"]
  assert name in found.issues.skipped[0]["why"]


@pytest.mark.parametrize(
  ("content", "message"),
  [
    (dict(obj_attr=[[0, 8.0]], rela_matrix=np.zeros(0)), "has the label 8"),
    (dict(obj_attr=[[0, 1]], rela_matrix=[[0, 1, 5]]), "has 1, not from 0 to 0"),
    (dict(obj_attr=[[0, 1]]), "has no 'rela_matrix'"),
  ],
)
def test_bad_sgae_graphs_are_named(tmp_path, images, content, message):
  writers.save_pickled(writers.sgae(tmp_path, images) / "coco_img_sg/2.npy", content)
  with pytest.raises(UserError, match=rf"2\.npy.*{message}"):
    writers.records(tmp_path, "graphs", tmp_path / "coco_img_sg")


def test_a_pickles_code_is_not_run(tmp_path):
  class MakesAFolder:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "made"),)

  writers.save_pickled(tmp_path / "1.npy", {"obj_attr": MakesAFolder()})
  with pytest.raises(UserError, match=r"it would run \w+\.mkdir"):
    arrays.load_dict(Path(tmp_path / "1.npy"))
  assert not (tmp_path / "made").exists()


def test_python_2_pickles_hold_their_bytes_as_text(tmp_path):
  def array(shape, code, data):
    make = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
    dtype = (
      b"cnumpy\ndtype\nU\2%bK\0K\1\x87R(K\3U\1<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
    )
    flags = b"K?tb" if code == b"O8" else b"K\0tb"
    return make + b"(K\1" + shape + dtype % code + flags + b"\x89" + data + b"tb"

  inner = array(b"K\1K\2\x86", b"f8", b"U\x10" + np.float64([0.1, 408]).tobytes())
  writers.save_pickled(path := tmp_path / "1.npy", {})
  header = path.read_bytes()[:128]
  path.write_bytes(
    header + b"\x80\2" + array(b")", b"O8", b"]}U\1a" + inner + b"sa") + b"."
  )
  by_numpy = np.load(path, allow_pickle=True, encoding="latin1").item()
  found = arrays.load_dict(Path(path))
  assert found["a"].tolist() == by_numpy["a"].tolist() == [[0.1, 408]]


def test_the_known_issues_are_handled_and_reported(tmp_path, images):
  files = writers.image_data(tmp_path / "graphs", images)
  man = dict(object_id=1, x=0, y=0, w=8, h=8, names=["man"], merged_object_ids=[7])
  guy, hat = (
    dict(object_id=i, x=0, y=0, w=8, h=999, name=x) for i, x in ((7, "guy"), (2, "hat"))
  )
  said = [(guy, "has", hat), (man, "HAS ", hat), (guy, "is", man)]
  relations = [dict(subject=s, predicate=p, object=o) for s, p, o in said]
  runs.write(files / "objects.json", [dict(image_id=1, objects=[man])])
  runs.write(files / "relationships.json", [dict(id=1, relationships=relations)])
  for _ in range(2):  # The second time, from the store.
    found = writers.prepared(tmp_path, "graphs", files, **{"graphs.missing": "empty"})
    graph = found.stores["graphs"][0]
    assert (graph["labels"], graph["predicates"]) == (["man", "hat"], ["has"])
    assert {what: x["count"] for what, x in found.issues.handled.items()} == {
      "objects that only a relation lists: added": 1,
      "images with a box far outside them: clipped": 1,
      "repeated relations: left out": 1,
      "relations of an object to itself: left out": 1,
      "images without a graph: given an empty one": 2,
    }


def triples_of(files):
  found = graph_files.read(graph_files.find(Path(files)), DataIssues()).images
  return {
    x.image_id: collections.Counter(
      (x.graph.labels[s], p, x.graph.labels[o], *x.graph.boxes[s, :2].round(3).tolist())
      for (s, o), p in zip(x.graph.pairs, x.graph.predicates, strict=True)
    )
    for x in found
  }


def corner(item, size):
  corner = np.float32([item["x"] / size["width"], item["y"] / size["height"]])
  return corner.clip(0, 1).round(3).tolist()


def test_the_real_gqa_graphs(real_data):
  path = real_data / "specimens/gqa/sceneGraphs.json"
  expected = {
    key: collections.Counter(
      (item["name"], r["name"], x["objects"][r["object"]]["name"], *corner(item, x))
      for item in x["objects"].values()
      for r in item["relations"]
    )
    for key, x in json.loads(path.read_bytes()).items()
  }
  assert len(expected) == 3 and triples_of(path.parent) == expected


def test_the_real_visual_genome(real_data):
  folder = real_data / "specimens/visual_genome"
  sizes, objects, relationships = (
    {x["image_id"]: x for x in runs.read(folder / f"{name}.json")}
    for name in ("image_data", "objects", "relationships")
  )
  found = triples_of(folder)
  assert len(found) == 10
  for image_id, entry in relationships.items():
    listed = objects[image_id]["objects"]
    by_id = {old: x for x in listed for old in x.get("merged_object_ids", ())}
    by_id |= {x["object_id"]: x for x in listed[::-1]}
    expected = collections.Counter()
    for relation in entry["relationships"]:
      s, o = (relation[role] for role in ("subject", "object"))
      s, o = (by_id.setdefault(x["object_id"], x) for x in (s, o))
      words = (s.get("name") or s["names"][0], relation["predicate"])
      words += (o.get("name") or o["names"][0],)
      expected[
        *(" ".join(x.lower().split()) for x in words), *corner(s, sizes[image_id])
      ] += 1
    assert found[str(image_id)] == expected
