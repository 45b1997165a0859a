"""Runs `configs/coco.py` briefly on generated files with all of COCO's counts.

  python tools/rehearse.py FOLDER [--width=128] [--steps=100] [--config.KEY=VALUE ...]

It prints the time and peak memory of `prepare`, and of both stages with the scoring of
5,000 validation and 5,000 test images. Run again, it goes on where it stopped.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_import import run_sgcap, write_tsv

_IMAGES, _HELD_OUT, _RESTVAL = 123_287, 5_000, 30_504
_SIXTH_CAPTION_EVERY = 372  # images, for 616,767 captions in all
_WORDS, _SKEW = 30_000, 1.41  # About 10,000 of them then occur five times.
_OBJECTS, _RELATIONS, _CLASSES, _PREDICATES = 36, 50, 150, 50


def karpathy_images(count: int) -> Iterator[dict[str, Any]]:
  rng = np.random.default_rng(0)
  shares = np.cumsum(np.arange(1, _WORDS + 1) ** -_SKEW)
  for image in range(count):
    sentences = []
    for _ in range(5 + (image % _SIXTH_CAPTION_EVERY == 0)):
      draws = shares[-1] * rng.random(7 + rng.geometric(0.29))
      words = [f"w{rank}" for rank in shares.searchsorted(draws)]
      sentences.append({"tokens": words, "raw": " ".join(words) + ".", "imgid": image})
    ends = np.cumsum([_HELD_OUT, _HELD_OUT, _RESTVAL]) * count / _IMAGES
    split = ("test", "val", "restval", "train")[ends.searchsorted(image, "right")]
    folder = "train2014" if split == "train" else "val2014"
    photo = {"filepath": folder, "filename": f"COCO_{folder}_{image:012}.jpg"}
    yield photo | dict(imgid=image, cocoid=image, split=split, sentences=sentences)


def graph(image: int) -> dict[str, Any]:
  """As full as the config allows."""
  rng = np.random.default_rng(image)
  boxes = np.sort(rng.random((_OBJECTS, 4))).round(3).tolist()
  labels = rng.integers(_CLASSES, size=_OBJECTS).tolist()
  pairs = rng.choice(_OBJECTS * (_OBJECTS - 1), _RELATIONS, replace=False).tolist()
  predicates = rng.integers(_PREDICATES, size=_RELATIONS).tolist()
  ends = (divmod(pair, _OBJECTS - 1) for pair in pairs)
  return {
    "image_id": image,
    "objects": [
      {"label": f"w{n}", "box": x} for n, x in zip(labels, boxes, strict=True)
    ],
    "relations": [
      {"subject": s, "predicate": f"w{_CLASSES + n}", "object": o + (o >= s)}
      for (s, o), n in zip(ends, predicates, strict=True)
    ],
  }


def write_coco(root: Path, count: int, width: int) -> None:
  root.mkdir(parents=True, exist_ok=True)
  with (root / "dataset_coco.json").open("w") as file:
    json.dump({"dataset": "coco", "images": list(karpathy_images(count))}, file)
  with (root / "graphs.jsonl").open("w") as file:
    file.writelines(json.dumps(graph(image)) + "\n" for image in range(count))
  write_tsv(root, count, width)


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  parser.add_argument("folder", type=Path)
  parser.add_argument("--images", type=int, default=_IMAGES)
  parser.add_argument("--width", type=int, default=128, help="2048 takes 70 GB")
  parser.add_argument("--steps", type=int, default=100, help="of each stage")
  arguments, overrides = parser.parse_known_args()
  folder = arguments.folder.resolve() / f"{arguments.images}x{arguments.width}"
  if not (root := folder / "coco").exists():
    write_coco(unfinished := folder / "unfinished", arguments.images, arguments.width)
    unfinished.rename(root)

  settings = {
    "data.root": root,
    "data.dir": folder / "prepared",
    "regions.source": "files",
    "graphs.source": "files",
    "graphs.files": root / "graphs.jsonl",
    "train.max_steps": arguments.steps,
  }
  for name, command in (("prepare", "prepare"), ("run", f"--workdir={folder}/run")):
    seconds, peak = run_sgcap([command, *overrides], settings)
    print(f"{name}: {seconds:,.0f} s, at most {peak:,.0f} MB of memory", flush=True)


if __name__ == "__main__":
  main()
