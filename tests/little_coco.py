"""Drawn scenes in COCO's and Visual Genome's layouts, with bottom-up features."""

import numpy as np
import runs
import writers

from sgcap_jax.data._datasets import scenes

PARTS = {"train2014": range(1, 33), "val2014": range(33, 57), "test2014": range(57, 62)}
VAL, TEST = range(33, 41), range(41, 49)  # The rest of val2014 is Karpathy's restval.
IN_GENOME = [i for i in range(1, 57) if i % 4]


def command(root, workdir, settings=()):
  """Returns the arguments of a run that learns enough for its captions to differ."""
  shared = {
    "data.source": "coco",
    "data.root": root,
    "graphs.files": root / "genome",
    "graphs.missing": "empty",
    "train.cross_entropy.epochs": 16,
    "train.cross_entropy.validate_every": 16,
    "train.self_critical.epochs": 0,
  }
  return runs.command(workdir, shared | dict(settings))


def write(root):
  karpathy, regions, size = [], [], dict(width=scenes.SIZE, height=scenes.SIZE)
  for part, ids in PARTS.items():
    (root / part).mkdir(parents=True)
    for i in ids:
      scene, name = scenes.invent(0, i), f"COCO_{part}_{i:012d}.jpg"
      scenes.draw(scene).save(root / part / name)
      features = np.random.default_rng(i).random((4, 6))
      regions.append(
        dict(id=i, name=name, size=size, boxes=scene.boxes, features=features)
      )
      split = {"train2014": "train"}.get(part, "restval")
      split = "val" if i in VAL else "test" if i in TEST else split
      sentences = [{"raw": text} for text in scene.captions]
      entry = dict(filepath=part, filename=name, cocoid=i, split=split)
      karpathy += [entry | {"sentences": sentences}] * (part != "test2014")
  runs.write(root / "dataset_coco.json", {"images": karpathy})
  listed = [
    dict(id=x["id"], file_name=x["name"], **size) for x in regions[len(karpathy) :]
  ]
  runs.write(root / "annotations/image_info_test2014.json", {"images": listed})
  writers.tsv(root / "features", regions)

  entries = [dict(image_id=1000 + i, coco_id=i, **size) for i in IN_GENOME]
  runs.write(root / "genome/image_data.json", entries)
  graphs = [
    {"image_id": 1000 + i, **scenes._as_visual_genome(scenes.invent(0, i))}
    for i in IN_GENOME
  ]
  runs.write(root / "genome/scene_graphs.json", graphs)
  return root
