"""Training on Visual Genome's graphs, with COCO's captions."""

import random

import numpy as np
import pytest
import runs

from sgcap_jax import experiment
from sgcap_jax._pipeline.config import configs

MODELS = {
  "Rel": dict(target="sgcap_jax.models:HierarchicalCaptioner", variant="rel"),
  "G": dict(
    target="sgcap_jax.models:CascadeCaptioner",
    variant="g",
    encoder=dict(target="sgcap_jax.models:GatedGCN", hidden=128),
  ),
}


def captioned_graphs(folder):
  """Each graph that has captions, in Visual Genome's layout, with its image's entry."""
  names, predicates, images, pairs, captions = (
    runs.read(folder / f"{name}.json")
    for name in (
      *("objects", "predicates", "image_data"),
      *("data_annos_img_test", "captions_val2014"),
    )
  )
  images = {str(image["image_id"]): image for image in images}
  captioned = {annotation["image_id"] for annotation in captions["annotations"]}
  for path, graph in pairs:
    if not graph or not graph["objs"]:
      continue
    image = images[path.rpartition("/")[2].removesuffix(".jpg")]
    if image["coco_id"] not in captioned:
      continue
    objects = [
      dict(object_id=i, names=[names[item["cls"]]], x=x, y=y, w=right - x, h=bottom - y)
      for i, item in enumerate(graph["objs"])
      for x, y, right, bottom in [item["bbox"]]
    ]
    relationships = [
      dict(subject_id=r["sub"], object_id=r["obj"], predicate=predicates[p])
      for r in graph["rels"]
      for p in r["pred"]
    ]
    reach = np.max([item["bbox"][2:] for item in graph["objs"]], axis=0).tolist()
    size = dict(width=image["width"] or reach[0], height=image["height"] or reach[1])
    graph = dict(
      image_id=image["image_id"], objects=objects, relationships=relationships
    )
    yield graph, image | size


def held_out_cider(source, folder, model, shuffled):
  graphs, images = map(list, zip(*captioned_graphs(source), strict=True))
  assert len(graphs) == 1894
  if shuffled:
    ids = random.Random(0).sample([image["coco_id"] for image in images], len(images))
    images = [image | {"coco_id": i} for image, i in zip(images, ids, strict=True)]
  runs.write(folder / "image_data.json", images)
  config = configs.from_file("configs/coco.py:small")
  config.model = MODELS[model] | {"hidden": 128, "dropout": 0.3}
  settings = {
    "data.captions": source / "captions_val2014.json",
    "data.test_fraction": 0.15,
    "regions.source": "none",
    "graphs.source": "files",
    "graphs.files": runs.write(folder / "scene_graphs.json", graphs),
    "graphs.missing": "skip",
    "graphs.max_objects": 16,
    "graphs.max_relations": 12,
    "vectors.width": 100,
    "train.skip_padding": False,
    "train.cross_entropy.epochs": 16,
    "train.cross_entropy.learning_rate": 5e-3,
    "train.self_critical.epochs": 0,
    "evaluate.metrics": "CIDEr",
  }
  config = configs.override(config, settings)
  return experiment.train(config, folder / "run").scores()["CIDEr"]


@runs.exhaustive
@pytest.mark.parametrize("model", ["Rel", "G"])
def test_captions_come_from_the_graphs(real_data, slow, tmp_path, model):
  source = real_data / "visual_genome_graphs"
  true = held_out_cider(source, tmp_path / "true", model, shuffled=False)
  shuffled = held_out_cider(source, tmp_path / "shuffled", model, shuffled=True)
  print(
    f"{model}: CIDEr {true:.3f} with true graphs, {shuffled:.3f} with shuffled ones."
  )
  assert true >= max(0.4, 4 * shuffled)


def test_photographs_and_graphs_to_scores(sgcap, real_data, downloads, tmp_path):
  settings = {
    "data.root": real_data / "visual_genome_photos",
    "regions.backbone": "timm/resnet18.a1_in1k",  # A tenth of the default's work.
    "regions.image_size": 128,
    "graphs.source": "files",
    "model.hidden": 64,
    "model.attention": 32,
    "model.encoder.hidden": 64,
    "train.skip_padding": False,
    "train.cross_entropy.epochs": 10,
    "train.cross_entropy.learning_rate": 5e-3,
    "train.self_critical.epochs": 0,
    "evaluate.batch_size": 16,
    "evaluate.metrics": "CIDEr",
  }
  flags = (
    "--config=configs/coco.py:small",
    f"--workdir={tmp_path}",
    *runs.flags(settings),
  )
  summary = sgcap("prepare", *flags)
  assert sum(summary[split]["images"] for split in ("train", "val", "test")) == 464
  scores = sgcap(*flags)
  assert scores["images"] == summary["test"]["images"]
  assert scores["CIDEr"] > 0.1
  assert runs.logged(tmp_path, "validation_score", "cross_entropy")
