"""Writes the same data in each format, as that format's own tools do."""

import base64
import csv
import json
import pickle
import random

import h5py
import numpy as np
import runs

from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare import prepare, resolve

CLASSES = ["dog", "hat", "horse", "traffic light", "café"]
PREDICATES = ["in front of", "on", "wearing"]
# Each fits the frames of VG150 and of the benchmark without rounding.
SIZES = [(512, 256), (256, 256), (192, 256)]
FRAMES = {(512, 256): (1000, 500), (256, 256): (600, 600), (192, 256): (600, 800)}


def invent(seed, count=3):
  """Images whose COCO ids are each other's Visual Genome ids."""
  rng, images = random.Random(seed), []
  for number in range(count):
    width, height = rng.choice(SIZES)
    labels = rng.sample(CLASSES, rng.randint(2, 4))
    # Ever smaller, so that the best come first in every format.
    sides = [(96 - 16 * i, 64 - 8 * i) for i in range(len(labels))]
    corners = [(rng.randrange(width - w), rng.randrange(height - h)) for w, h in sides]
    boxes = [
      [x, y, x + w, y + h] for (x, y), (w, h) in zip(corners, sides, strict=True)
    ]
    images.append(
      dict(
        id=number + 1,
        genome=(number + 1) % count + 1,
        name=f"COCO_val2014_{number + 1:012d}.jpg",
        size=dict(width=width, height=height),
        labels=labels,
        boxes=boxes,
        relations=[(i, rng.choice(PREDICATES), i + 1) for i in range(len(labels) - 1)],
        features=np.random.default_rng([seed, number]).random((len(labels), 6), "f4"),
      )
    )
  return images


def coco(root, images):
  content = {
    "images": [dict(id=x["id"], file_name=x["name"], **x["size"]) for x in images],
    "annotations": [dict(image_id=x["id"], caption="A dog.") for x in images],
  }
  return runs.write(root / "annotations" / "captions_val2014.json", content)


def config_for(root, settings, name="coco.py"):
  none = {"regions.source": "none", "graphs.source": "none"}
  settings = none | {"data.root": root, "data.min_count": 1} | settings
  return resolve.fitted(configs.override(configs.from_file(name), settings))


def prepared(root, kind, files, **settings):
  """`kind` is regions or graphs."""
  settings |= {f"{kind}.source": "files", f"{kind}.files": files}
  return prepare.prepare(Sources.of(config_for(root, settings)))


def records(root, kind, files, **settings):
  store = prepared(root, kind, files, **settings).stores[kind]
  return store.read(store.ids)


def encoded(array):
  return base64.b64encode(np.asarray(array, "<f4").tobytes()).decode()


def tsv(folder, images):
  """In two shards."""
  folder.mkdir(exist_ok=True)
  for shard in range(2):
    with (folder / f"karpathy_train.tsv.{shard}").open("w", newline="") as file:
      csv.writer(file, delimiter="\t").writerows(
        [
          x["id"],
          *x["size"].values(),
          len(x["boxes"]),
          encoded(x["boxes"]),
          encoded(x["features"]),
        ]
        for x in images[::-1][shard::2]
      )
  return folder


def npz(folder, images):
  for name in ("cocobu_att", "cocobu_box"):
    (folder / name).mkdir(parents=True, exist_ok=True)
  for x in images:
    arrays = {"feat" if x["id"] % 2 else "z": x["features"]}
    np.savez_compressed(folder / "cocobu_att" / str(x["id"]), **arrays)
    np.save(folder / "cocobu_box" / str(x["id"]), np.float32(x["boxes"]))
  return folder


def npy(folder, images):
  for name in ("clip_att", "clip_box"):
    (folder / name).mkdir(parents=True, exist_ok=True)
  for x in images:
    np.save(folder / "clip_att" / str(x["id"]), x["features"])
    np.save(folder / "clip_box" / str(x["id"]), np.float32(x["boxes"]))
  return folder


def hdf5(folder, images):
  folder.mkdir(exist_ok=True)
  with h5py.File(folder / "coco_detections.hdf5", "w") as file:
    for x in images:
      file[f"{x['id']}_features"] = x["features"]
      file[f"{x['id']}_boxes"] = np.float32(x["boxes"])
      file[f"{x['id']}_cls_prob"] = np.ones((len(x["boxes"]), 3), "f4")
  return folder


def image_data(folder, images):
  entries = [dict(image_id=x["genome"], coco_id=x["id"], **x["size"]) for x in images]
  runs.write(folder / "image_data.json", entries)
  return folder


def _objects(image):
  return [
    dict(object_id=10 + i, names=[label], x=x, y=y, w=right - x, h=bottom - y)
    for i, (label, (x, y, right, bottom)) in enumerate(
      zip(image["labels"], image["boxes"], strict=True)
    )
  ]


def scene_graphs(folder, images):
  def entry(x):
    relations = [
      dict(subject_id=10 + s, predicate=p.upper(), object_id=10 + o)
      for s, p, o in x["relations"]
    ]
    return dict(image_id=x["genome"], objects=_objects(x), relationships=relations)

  runs.write(folder / "scene_graphs.json", [*map(entry, images)])
  return image_data(folder, images)


def relationships(folder, images):
  def entry(x):
    ends = _objects(x)
    relations = [
      dict(subject=ends[s], predicate=p, object=ends[o]) for s, p, o in x["relations"]
    ]
    return dict(image_id=x["genome"], relationships=relations)

  runs.write(folder / "relationships.json", [*map(entry, images)])
  return image_data(folder, images)


def objects_and_relationships(folder, images):
  entries = [dict(image_id=x["genome"], objects=_objects(x)) for x in images[::-1]]
  runs.write(folder / "objects.json", entries)
  return relationships(folder, images)


def gqa(folder, images):
  def entry(x):
    objects = {
      str(item["object_id"]): item | dict(name=item["names"][0], relations=[])
      for item in _objects(x)
    }
    for s, p, o in x["relations"]:
      objects[str(10 + s)]["relations"].append(dict(name=p, object=str(10 + o)))
    return dict(objects=objects, **x["size"])

  for name, part in ("train", images[1:]), ("val", images[:1]):
    runs.write(
      folder / f"{name}_sceneGraphs.json", {x["genome"]: entry(x) for x in part}
    )
  return image_data(folder, images)


def msdn(folder, images):
  def entry(x):
    objects = zip(x["labels"], x["boxes"], strict=True)
    return dict(
      id=x["id"],
      path=f"{x['genome']}.jpg",
      objects=[{"class": label, "box": box} for label, box in objects],
      relationships=[
        dict(sub_id=s, obj_id=o, predicate=p.replace(" ", "_"))
        for s, p, o in x["relations"]
      ],
    )

  runs.write(folder / "train.json", [*map(entry, images[1:])])
  runs.write(folder / "test.json", [entry(images[0]) | images[0]["size"]])
  predicates = [p.replace(" ", "_") for p in PREDICATES]
  runs.write(folder / "categories.json", dict(object=CLASSES, predicate=predicates))
  return image_data(folder, images)


def vg150(folder, images):
  arrays = {"split": [0] * len(images)}
  for x in images:
    first, scale = len(arrays.get("labels", ())), 1024 // max(x["size"].values())
    new = {
      "labels": [[CLASSES.index(label) + 1] for label in x["labels"]],
      "boxes_1024": [
        [scale * n for n in ((a + c) // 2, (b + d) // 2, c - a, d - b)]
        for a, b, c, d in x["boxes"]
      ],
      "relationships": [[first + s, first + o] for s, _, o in x["relations"]],
      "predicates": [[PREDICATES.index(p) + 1] for _, p, _ in x["relations"]],
    }
    for kind, key in ("box", "labels"), ("rel", "predicates"):
      new[f"img_to_first_{kind}"] = [start := len(arrays.get(key, ()))]
      new[f"img_to_last_{kind}"] = [start + len(new[key]) - 1]
    arrays |= {key: arrays.get(key, []) + rows for key, rows in new.items()}
  names = {"idx_to_label": CLASSES, "idx_to_predicate": PREDICATES}
  dictionaries = {key: dict(enumerate(words, 1)) for key, words in names.items()}
  runs.write(folder / "VG-SGG-dicts.json", dictionaries)
  with h5py.File(folder / "VG-SGG.h5", "w") as file:
    file.update(arrays)
  return image_data(folder, images)


def vrd(folder, images):
  def end(x, i):
    left, top, right, bottom = x["boxes"][i]
    return dict(category=CLASSES.index(x["labels"][i]), bbox=[top, bottom, left, right])

  def entry(x):
    return [
      dict(subject=end(x, s), predicate=PREDICATES.index(p), object=end(x, o))
      for s, p, o in x["relations"]
    ]

  for name, part in ("train", images[1:]), ("test", images[:1]):
    runs.write(folder / f"annotations_{name}.json", {x["name"]: entry(x) for x in part})
    sizes = {x["name"]: x["size"] for x in part}
    runs.write(folder / f"{name}_image_metadata.json", sizes)
  runs.write(folder / "objects.json", CLASSES)
  runs.write(folder / "predicates.json", PREDICATES)
  return folder


def benchmark(folder, images):
  def entry(x):
    size = tuple(x["size"].values())
    return dict(
      bbox=(np.divide(x["boxes"], size * 2) * (FRAMES[size] * 2)).tolist(),
      bbox_labels=[CLASSES.index(label) + 1 for label in x["labels"]],
      bbox_scores=[1.0] * len(x["labels"]),
      rel_pairs=[[s, o] for s, _, o in x["relations"]],
      rel_labels=[PREDICATES.index(p) + 1 for _, p, _ in x["relations"]],
      rel_scores=[1.0] * len(x["relations"]),
    )

  info = dict(
    idx_to_files=[f"/somewhere/else/{x['name']}" for x in images[::-1]],
    ind_to_classes=["__background__", *CLASSES],
    ind_to_predicates=["__background__", *PREDICATES],
  )
  runs.write(folder / "custom_data_info.json", info)
  runs.write(
    folder / "custom_prediction.json", dict(enumerate(map(entry, images[::-1])))
  )
  return folder


def save_pickled(path, value, protocol=2):
  path.parent.mkdir(parents=True, exist_ok=True)
  with path.open("wb") as file:
    header = dict(descr="|O", fortran_order=False, shape=())
    np.lib.format.write_array_header_1_0(file, header)
    pickle.dump(np.array(value, object), file, protocol)


def sgae(folder, images):
  words = CLASSES + PREDICATES
  save_pickled(folder / "coco_pred_sg_rela.npy", {"i2w": dict(enumerate(words))})
  for x in images:
    rows = [
      [i, words.index(name), 0, 0, 1, 1, -1] for i, name in enumerate(x["labels"])
    ]
    relations = [[s, o, words.index(p)] for s, p, o in x["relations"]]
    content = dict(obj_attr=np.float64(rows), rela_matrix=np.asfortranarray(relations))
    save_pickled(folder / "coco_img_sg" / f"{x['id']}.npy", content, 2 + x["id"] % 3)
  return folder


def relations_file(path, images, first_id=1):
  """Its own ids count from 0, and its labels' from `first_id`."""
  content = dict(images=[], annotations=[], rel_annotations=[])
  for key, labels in dict(categories=CLASSES, rel_categories=PREDICATES).items():
    content[key] = [dict(id=i, name=x) for i, x in enumerate(labels, first_id)]
  for number, x in enumerate(images):
    content["images"].append(dict(id=number, file_name=x["name"], **x["size"]))
    start = len(content["annotations"])
    for i, (left, top, right, bottom) in enumerate(x["boxes"]):
      box = [left, top, right - left, bottom - top]
      label = CLASSES.index(x["labels"][i]) + first_id
      item = dict(id=start + i, image_id=number, category_id=label, bbox=box)
      content["annotations"].append(item)
    for s, name, o in x["relations"]:
      ends = dict(subject_id=start + s, object_id=start + o)
      label = PREDICATES.index(name) + first_id
      content["rel_annotations"].append(
        dict(image_id=number, predicate_id=label, **ends)
      )
  return runs.write(path, content)


def coco_relations(folder, images):
  for i, split in enumerate(("train", "valid", "test")):
    relations_file(folder / split / "_annotations.coco.json", images[i::3], i % 2)
  return folder


def json_lines(folder, images):
  def entry(x):
    objects = zip(x["labels"], x["boxes"], strict=True)
    return dict(
      image_id=x["id"],
      **x["size"],
      objects=[dict(label=label, box=box) for label, box in objects],
      relations=[dict(subject=s, predicate=p, object=o) for s, p, o in x["relations"]],
    )

  folder.mkdir(exist_ok=True)
  (folder / "graphs.jsonl").write_text(
    "".join(json.dumps(entry(x)) + "\n" for x in images)
  )
  return folder


def triples(folder, images):
  folder.mkdir(exist_ok=True)
  with (folder / "triples.csv").open("w", newline="", encoding="utf-8") as file:
    csv.writer(file).writerow(["file_name", "caption", "triples"])
    for x in images:
      said = (f"{x['labels'][s]}, {p}, {x['labels'][o]}" for s, p, o in x["relations"])
      csv.writer(file).writerow([x["name"], "A dog.", "; ".join(said)])
  return folder / "triples.csv"


REGIONS = [tsv, npz, npy, hdf5]
GRAPHS = [
  *(scene_graphs, relationships, objects_and_relationships, gqa, msdn, vg150, vrd),
  *(benchmark, sgae, json_lines, triples, coco_relations),
]
