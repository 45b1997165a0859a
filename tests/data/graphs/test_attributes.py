"""Attributes of objects: in files, stores, batches and encoders."""

import dataclasses

import h5py
import jax
import numpy as np
import pytest
import runs
import writers

from sgcap_jax import UserError, data, models

WORDS = ["red", "very old"]  # of each image's first object


def edit(path, change):
  change(content := runs.read(path))
  runs.write(path, content)


def genome(folder, images):
  def change(content):
    for x in content:
      x["objects"][0]["attributes"] = ["Red ", "", "very  old", "red"]

  edit(writers.scene_graphs(folder, images) / "scene_graphs.json", change)


def genome_apart(folder, images):
  writers.objects_and_relationships(folder, images)
  entries = [
    {"image_id": x["image_id"], "attributes": [x["objects"][0] | {"attributes": WORDS}]}
    for x in runs.read(folder / "objects.json")
  ]
  runs.write(folder / "attributes.json", entries)


def gqa(folder, images):
  def change(content):
    for x in content.values():
      next(iter(x["objects"].values()))["attributes"] = WORDS

  for path in writers.gqa(folder, images).glob("*ceneGraphs.json"):
    edit(path, change)


def vg150(folder, images):
  with h5py.File(writers.vg150(folder, images) / "VG-SGG.h5", "r+") as file:
    rows = np.zeros((len(file["labels"]), 10), int)
    rows[[x for x in np.ravel(file["img_to_first_box"]) if x >= 0], :2] = 2, 1
    file["attributes"] = rows
  names = {"1": WORDS[1], "2": WORDS[0]}
  edit(folder / "VG-SGG-dicts.json", lambda x: x.update(idx_to_attribute=names))


@pytest.mark.parametrize("write", [genome, genome_apart, gqa, vg150])
def test_they_are_read_stored_and_exported(sgcap, tmp_path, write):
  writers.coco(tmp_path, images := writers.invent(0))
  write(files := tmp_path / "graphs", images)
  settings = {"data.root": tmp_path, "regions.source": "none", "graphs.source": "files"}
  flags = "prepare", "--config=coco.py", *runs.flags(settings | {"graphs.files": files})
  sgcap(*flags, f"--export_graphs={tmp_path / 'with.jsonl'}")
  found = data.read_graphs(tmp_path / "with.jsonl").values()
  for graph, image in zip(found, images, strict=True):
    assert [*map(list, graph.attributes)] == [WORDS] + [[]] * (len(image["labels"]) - 1)
  sgcap(*flags, "--config.graphs.attributes=False", f"--export_graphs={files}/no.jsonl")
  assert "attributes" not in (files / "no.jsonl").read_text()


def test_factuals_is_gives_an_attribute(tmp_path):
  writers.coco(tmp_path, images := writers.invent(0))
  triples = "( pot , is , red ) , ( pot , is , vase ) , ( vase , on , sill )"
  rows = (f'{x["name"]},A pot.,"{triples}"\n' for x in images)
  (file := tmp_path / "a.csv").write_text("file_name,caption,triples\n" + "".join(rows))
  record = writers.records(tmp_path, "graphs", file)["1"]
  assert record["labels"] == ["pot", "vase", "sill"]
  assert (record["attributes"], record["predicates"]) == (["red", "", ""], ["is", "on"])


def example(attributes):
  graph = data.Graph.from_relations(["dog", "sofa"], [(0, "on", 1)], None, attributes)
  return data.Example("a red dog on an old sofa", graph=graph)


def test_an_encoder_adds_their_mean_to_their_object():
  dataset = data.Dataset([example([["red", "old"], []])], label_vectors=8)
  graph = jax.tree.map(lambda x: x[0], next(dataset.batches(1)).graph)
  dog, red, old = dataset.labels.encode(["dog", "red", "old"])
  assert graph.attributes.tolist() == [[red, old, 0, 0], [0] * 4]
  plain = dataclasses.replace(graph, attributes=None, attribute_vectors=None)

  def shifted(table):
    table = np.array(table)
    table[dog] += (table[red] + table[old]) / 2
    return table

  gcn = models.GatedGCN(len(dataset.labels), hidden=8)
  params = jax.jit(gcn.init)(jax.random.key(0), plain)["params"]
  same = params | {"embed": {"embedding": shifted(params["embed"]["embedding"])}}
  apply = jax.jit(gcn.apply)
  found, expected = apply({"params": params}, graph), apply({"params": same}, plain)
  np.testing.assert_allclose(found.values, expected.values, atol=1e-5)
  encode = jax.jit(models.TripleEncoder().apply)
  expected = encode({}, plain.with_vectors(shifted(dataset.label_vectors)))
  np.testing.assert_allclose(encode({}, graph).values, expected.values, atol=1e-6)


@pytest.mark.parametrize("attributes", [[["red"]], ["red", "old"]])
def test_each_object_needs_a_list(attributes):
  with pytest.raises(UserError, match=r"attributes.* should .* list"):
    example(attributes)
