"""A generated data set with COCO's counts: English-like captions, and photographs.

An image has a few objects, and its captions are sentences about them, which split into
tuples. Its photograph is noise, with the objects' numbers in its first pixels for
`generated_vision` to read.
"""

import itertools
import json
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES = 123_287
_ENDS = np.cumsum([5_000, 5_000, 30_504]) / IMAGES  # of all splits but the last
_SPLITS = ("test", "val", "restval", "train")
_SIXTH_CAPTION_EVERY = 372  # images, for 616,767 captions in all
_OBJECTS = 6  # of an image
_SIDE = 32  # pixels
_SYLLABLES = [c + v for c in "bdfgkmnpvz" for v in "aeou"]
NOUNS = ["".join(x) + "k" for x in itertools.product(_SYLLABLES, repeat=3)][:30_000]
_SKEW, _OFFSET = 1.55, 12  # of Zipf's law. The vocabulary then has about 8,400 words.
_ADJECTIVES = (
  *("white", "black", "red", "blue", "green", "brown", "yellow", "large", "small"),
  *("young", "old", "wooden", "tall", "empty", "busy", "colorful"),
)
_VERBS = (
  *("sitting", "standing", "walking", "lying", "riding", "flying", "playing"),
  *("parked", "looking", "running", "eating", "waiting"),
)
_PREPOSITIONS = ("on", "in", "with", "near", "next to", "in front of", "at", "under")
_SENTENCES = (
  "A {adjective} {0} {verb} {preposition} a {1} near the {2}.",
  "Two {0}s are {verb} {preposition} a {adjective} {1}.",
  "A {0} and a {2} {verb} {preposition} the {adjective} {1}.",
  "A {adjective} {0} with a {2} is {verb} {preposition} a {1} by the {3}.",
)


def write(root: Path, count: int) -> None:
  """Writes `dataset_coco.json`, and the photographs in `train2014` and `val2014`."""
  for folder in ("train2014", "val2014"):
    (root / folder).mkdir(parents=True, exist_ok=True)
  rng = np.random.default_rng(0)
  shares = np.cumsum((_OFFSET + np.arange(len(NOUNS))) ** -_SKEW)
  images = []
  for image in range(count):
    objects = shares.searchsorted(shares[-1] * rng.random(_OBJECTS))
    captions = 5 + (image % _SIXTH_CAPTION_EVERY == 0)
    texts = [_caption(objects, rng) for _ in range(captions)]
    split = _SPLITS[_ENDS.searchsorted((image + 0.5) / count)]
    folder = "train2014" if split == "train" else "val2014"
    name = f"COCO_{folder}_{image:012}.png"
    _photograph(objects, rng).save(root / folder / name, compress_level=0)
    sentences = [{"raw": x, "tokens": x.lower()[:-1].split()} for x in texts]
    images.append(
      {"filepath": folder, "filename": name}
      | {"imgid": image, "cocoid": image, "split": split, "sentences": sentences}
    )
  with (root / "dataset_coco.json").open("w") as file:
    json.dump({"dataset": "coco", "images": images}, file)


def _photograph(objects: np.ndarray, rng: np.random.Generator) -> Image.Image:
  """Draws blocks of random colours, so that no two images are near copies."""
  blocks = rng.integers(0, 256, (4, 4, 3), np.uint8)
  pixels = blocks.repeat(_SIDE // 4, axis=0).repeat(_SIDE // 4, axis=1)
  pixels[0, :_OBJECTS, 0], pixels[0, :_OBJECTS, 1] = divmod(objects, 256)
  return Image.fromarray(pixels)


def objects_in(pixels: np.ndarray) -> np.ndarray:
  """Reads a photograph's objects, as positions in `NOUNS`."""
  return pixels[0, :_OBJECTS, :2] @ np.array([256, 1])


def _caption(objects: np.ndarray, rng: np.random.Generator) -> str:
  """Writes a caption whose other words go with its subject, so that triples recur."""
  chosen = rng.permutation(objects)
  sentence, *shifts = rng.integers((len(_SENTENCES), 2, 2, 2))
  adjective, verb, preposition = (
    words[(chosen[0] + shift) % len(words)]
    for words, shift in zip((_ADJECTIVES, _VERBS, _PREPOSITIONS), shifts, strict=True)
  )
  return _SENTENCES[sentence].format(
    *(NOUNS[x] for x in chosen),
    adjective=adjective,
    verb=verb,
    preposition=preposition,
  )
