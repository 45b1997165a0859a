"""A generated data set with COCO's counts: English-like captions, and their features.

An image has a few objects. Its captions are sentences about them, which split into
tuples. Its features are their vectors with noise, so like images have like captions.
"""

import itertools
import json
from pathlib import Path

import numpy as np

IMAGES = 123_287
CELLS, WIDTH = 49, 768  # of the default backbone's grid
_ENDS = np.cumsum([5_000, 5_000, 30_504]) / IMAGES  # of all splits but the last
_SPLITS = ("test", "val", "restval", "train")
_SIXTH_CAPTION_EVERY = 372  # images, for 616,767 captions in all
_OBJECTS = 6  # of an image
_SYLLABLES = [c + v for c in "bdfgkmnpvz" for v in "aeou"]
_NOUNS = ["".join(x) + "k" for x in itertools.product(_SYLLABLES, repeat=3)][:30_000]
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


def write(root: Path, count: int, width: int) -> None:
  """Writes `dataset_coco.json`, and `features/` with an array for each image."""
  (root / "features").mkdir(parents=True, exist_ok=True)
  rng = np.random.default_rng(0)
  shares = np.cumsum((_OFFSET + np.arange(len(_NOUNS))) ** -_SKEW)
  vectors = rng.standard_normal((len(_NOUNS), width), np.float32)
  images = []
  for image in range(count):
    objects = shares.searchsorted(shares[-1] * rng.random(_OBJECTS))
    cells = vectors[rng.choice(objects, CELLS)] + 0.3 * rng.standard_normal(width, "f4")
    np.save(root / "features" / f"{image}.npy", cells.astype(np.float16))
    captions = 5 + (image % _SIXTH_CAPTION_EVERY == 0)
    texts = [_caption(objects, rng) for _ in range(captions)]
    split = _SPLITS[_ENDS.searchsorted((image + 0.5) / count)]
    folder = "train2014" if split == "train" else "val2014"
    sentences = [{"raw": x, "tokens": x.lower()[:-1].split()} for x in texts]
    images.append(
      {"filepath": folder, "filename": f"COCO_{folder}_{image:012}.jpg"}
      | {"imgid": image, "cocoid": image, "split": split, "sentences": sentences}
    )
  with (root / "dataset_coco.json").open("w") as file:
    json.dump({"dataset": "coco", "images": images}, file)


def _caption(objects: np.ndarray, rng: np.random.Generator) -> str:
  """The other words go with the subject, so that triples recur as real ones do."""
  chosen = rng.permutation(objects)
  sentence, *shifts = rng.integers((len(_SENTENCES), 2, 2, 2))
  adjective, verb, preposition = (
    words[(chosen[0] + shift) % len(words)]
    for words, shift in zip((_ADJECTIVES, _VERBS, _PREPOSITIONS), shifts, strict=True)
  )
  return _SENTENCES[sentence].format(
    *(_NOUNS[x] for x in chosen),
    adjective=adjective,
    verb=verb,
    preposition=preposition,
  )
