"""Generates the demo's synthetic images, in COCO's and Visual Genome's file formats.

A scene has two pairs of coloured shapes, each with a spatial relation. Every caption
states one of the relations, so object labels alone are not enough to caption a scene.
"""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

from etils.epath import Path
from PIL import Image, ImageDraw

from sgcap_jax._runtime import hosts, storage
from sgcap_jax.data._graphs.formats import visual_genome

_VERSION = 2
SIZE = 96
_QUARTER = SIZE // 2
_COLOURS = {
  "red": "#e03131",
  "green": "#2f9e44",
  "blue": "#1c7ed6",
  "yellow": "#fab005",
}
_SHAPES = ("circle", "square", "triangle")
# Each predicate maps to the (x, y, radius) of its subject and of its object, in pixels
# within one quadrant of the picture.
_LAYOUTS = {
  "above": ((24, 12, 9), (24, 36, 9)),
  "left of": ((12, 24, 9), (36, 24, 9)),
  "inside": ((24, 28, 6), (24, 24, 21)),
}
_CONVERSE = {"above": "below", "left of": "right of", "inside": "around"}
_CONVERSE |= {converse: predicate for predicate, converse in _CONVERSE.items()}
_PHRASINGS = (
  "A {} {} a {}.",
  "A {} is {} a {}.",
  "There is a {} {} a {}.",
  "A picture of a {} {} a {}.",
  "The {} is {} the {}.",
)


@dataclasses.dataclass(frozen=True)
class Scene:
  labels: list[str]
  boxes: list[tuple[int, int, int, int]]  # in pixels
  relations: list[tuple[int, str, int]]
  captions: list[str]


def invent(seed: int, image_id: int) -> Scene:
  rng = random.Random(f"{seed} {image_id}")
  labels = [f"{colour} {rng.choice(_SHAPES)}" for colour in rng.sample([*_COLOURS], 4)]
  boxes, relations = [], []
  first_column = rng.randrange(2)
  for pair in range(2):
    left, top = _QUARTER * (first_column ^ pair), _QUARTER * pair
    predicate = rng.choice([*_LAYOUTS])
    for x, y, radius in _LAYOUTS[predicate]:
      x, y = left + x + rng.randint(-2, 2), top + y + rng.randint(-2, 2)
      boxes.append((x - radius, y - radius, x + radius, y + radius))
    relation = (2 * pair, predicate, 2 * pair + 1)
    relations.append(rng.choice([relation, _converse(relation)]))

  statements = [*relations, *relations, _converse(rng.choice(relations))]
  rng.shuffle(statements)
  captions = [
    phrasing.format(labels[s], predicate, labels[o])
    for phrasing, (s, predicate, o) in zip(_PHRASINGS, statements, strict=True)
  ]
  return Scene(labels, boxes, relations, captions)


def _converse(relation: tuple[int, str, int]) -> tuple[int, str, int]:
  """States a relation the other way round: "a above b" becomes "b below a"."""
  subject, predicate, target = relation
  return target, _CONVERSE[predicate], subject


def draw(scene: Scene) -> Image.Image:
  picture = Image.new("RGB", (SIZE, SIZE), "white")
  pen = ImageDraw.Draw(picture)
  shapes = zip(scene.labels, scene.boxes, strict=True)
  for label, box in sorted(shapes, key=lambda shape: shape[1][0] - shape[1][2]):
    colour, shape = label.split()
    left, top, right, bottom = box
    if shape == "circle":
      pen.ellipse(box, _COLOURS[colour])
    elif shape == "square":
      pen.rectangle(box, _COLOURS[colour])
    else:
      corners = [(left, bottom), ((left + right) / 2, top), (right, bottom)]
      pen.polygon(corners, _COLOURS[colour])
  return picture


def write(data_dir: Path, count: int, seed: int) -> Path:
  """Writes `count` synthetic scenes unless they exist, and returns their folder."""
  root = data_dir / "sgcap_scenes" / f"v{_VERSION}-count{count}-seed{seed}"
  hosts.on_leader(lambda: _write(root, count, seed))
  return root


def _write(root: Path, count: int, seed: int) -> None:
  captions_file = root / "annotations" / "captions_train2014.json"
  if captions_file.exists():
    return
  images, annotations, graphs, image_data, scenes = [], [], [], [], {}
  for image_id in range(1, count + 1):
    scene, name = invent(seed, image_id), f"{image_id:06d}.png"
    scenes[root / "images" / name] = scene
    size = {"width": SIZE, "height": SIZE}
    images.append({"id": image_id, "file_name": name, **size})
    annotations += [{"image_id": image_id, "caption": text} for text in scene.captions]
    image_data.append({"image_id": image_id, "coco_id": image_id, "url": name, **size})
    graphs.append({"image_id": image_id, **_as_visual_genome(scene)})
  with ThreadPoolExecutor() as threads:  # Most of a file's time is a wait for the disk.
    list(threads.map(_save_picture, scenes, scenes.values()))
  storage.write_json(root / visual_genome.GRAPHS, graphs, indent=None)
  storage.write_json(root / visual_genome.IMAGE_DATA, image_data, indent=None)
  content = {"images": images, "annotations": annotations}
  storage.write_json(captions_file, content, indent=None)


def _save_picture(path: Path, scene: Scene) -> None:
  with storage.replacing(path) as scratch:
    draw(scene).save(scratch)


def _as_visual_genome(scene: Scene) -> dict[str, object]:
  objects = [
    dict(object_id=i, names=[label], x=x, y=y, w=right - x, h=bottom - y)
    for i, (label, (x, y, right, bottom)) in enumerate(
      zip(scene.labels, scene.boxes, strict=True)
    )
  ]
  relationships = [
    dict(subject_id=s, predicate=predicate, object_id=o)
    for s, predicate, o in scene.relations
  ]
  return {"objects": objects, "relationships": relationships}
