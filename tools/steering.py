"""Measures how well a run's captions follow a focus, and prints one JSON object.

  python tools/steering.py --workdir=DIR [--split=val] [--retrieved]

An image's focuses are the five best triples of its graph of which the plain caption
lacks an end. With `--retrieved`, they come from graphs.source=captions, so that runs on
different graphs get the same candidates. `docs/results.md` describes the figures.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import lemminflect
import numpy as np

import sgcap_jax
from sgcap_jax import (
  UserError,
  data,
  experiment,
  inference,
  metrics,
  tokenizers,
  training,
)

Triple = tuple[str, ...]
Focused = Mapping[int, Triple]  # by the image's position
_FOCUSES = 5


@functools.cache
def singular(word: str) -> str:
  return min(lemminflect.getAllLemmas(word).get("NOUN", [word]), key=len)


def words_of(caption: str) -> list[str]:
  """Splits a caption as the scores do, since a pretrained captioner punctuates."""
  return tokenizers.UnicodeTokenizer().split(caption)


def place_of(label: str, caption: str) -> int | None:
  """Where a caption names the label's head noun, in the singular or the plural."""
  words, head = [*map(singular, words_of(caption))], singular(label.split()[-1])
  return words.index(head) if head in words else None


def names_both(triple: Triple, caption: str) -> bool:
  return all(place_of(end, caption) is not None for end in triple[::2])


class Writer:
  """Decodes a split as its run does, with a focus for some of the images."""

  def __init__(self, run: experiment.Run, split: str) -> None:
    self._run, self._images = run, run.dataset(split)
    self._parallel = training.Parallel()
    # A pretrained captioner's vocabulary writes a focus as text.
    as_text = getattr(run.vocabulary, "focus", None)
    self._encode = as_text or data.FocusWords(run.vocabulary).encode
    self._none = np.zeros_like(
      self._encode(["dog"] if as_text else run.vocabulary.words[:1])
    )
    self._search = inference.Search(
      *(run.captioning, run.params, len(run.vocabulary), run.config.decode),
      self._parallel,
    ).captions()
    self.examples = self._images.examples

  def knows(self, triple: Triple) -> bool:
    with contextlib.suppress(UserError):
      return self._encode(triple).shape == self._none.shape
    return False

  def __call__(self, focuses: Focused) -> dict[int, str]:
    size = self._run.config.evaluate.batch_size * len(self._parallel.devices)
    vocabulary = self._run.vocabulary
    found: dict[int, str] = {}
    for start in range(0, len(focuses), size):
      index = np.resize(list(focuses)[start : start + size], size)
      ids = [self._encode(focuses[i]) if focuses[i] else self._none for i in index]
      focus = jnp.asarray(np.stack(ids)[:, None])
      batch = dataclasses.replace(self._images.load(index), focus=focus)
      tokens = np.asarray(self._search(self._parallel.shard(batch))).reshape(size, -1)
      found |= dict(zip(index.tolist(), vocabulary.decode(tokens), strict=True))
    return found


def measure(
  run: experiment.Run, split: str, retrieved: bool = False
) -> dict[str, object]:
  write = Writer(run, split)
  examples = write.examples
  if retrieved:
    prepared = experiment.prepare(run.config, {"graphs.source": "captions"})
    assert isinstance(prepared, experiment.PreparedData)
    examples = prepared.dataset(split).examples
  references = {i: example.captions for i, example in enumerate(write.examples)}
  plain = write(dict.fromkeys(references, ()))
  lacked = {
    i: [x for x in graph.triples() if not names_both(x, plain[i]) and write.knows(x)]
    for i, example in enumerate(examples)
    if (graph := example.graph)
  }
  ranks = [
    {i: own[rank] for i, own in lacked.items() if len(own) > rank}
    for rank in range(_FOCUSES)
  ]
  if not ranks[0]:
    raise UserError("The plain captions lack none of their graphs' triples.")
  written = [write(focuses) for focuses in ranks if focuses]
  swapped = write({i: triple[::-1] for i, triple in ranks[0].items()})

  def total_cider(captions: dict[int, str]) -> float:
    """With the whole split's document frequencies."""
    found = metrics.score_captions(
      plain | captions, references, "CIDEr", per_image=True
    )
    return sum(found["per_image"][i]["CIDEr"] for i in captions)

  pairs = [(ranks[n][i], x) for n, own in enumerate(written) for i, x in own.items()]
  places = [[place_of(end, x) for end in triple[::2]] for triple, x in pairs]
  named = [(s, o) for s, o in places if s is not None and o is not None]
  shares = [
    np.mean([names_both(ranks[n][i], x[i]) for n, x in enumerate(written) if i in x])
    for i in ranks[0]
  ]
  by_image = metrics.estimate(shares)  # An image's focuses are not independent.
  five = {i: [own[i] for own in written] for i in ranks[-1]}
  return {
    "images": len(ranks[0]),
    "focuses": len(pairs),
    "names_both": len(named) / len(pairs),
    "names_both_by_image": dict(mean=by_image.mean, interval=by_image.interval),
    "subject_first": sum(s <= o for s, o in named) / max(len(named), 1),
    "CIDEr": sum(map(total_cider, written)) / len(pairs),
    "plain_CIDEr": sum(total_cider({i: plain[i] for i in x}) for x in written)
    / len(pairs),
    "swap_changes": float(np.mean([swapped[i] != written[0][i] for i in swapped])),
    "images_with_five": len(five),
    **(metrics.diversity(five, references) if five else {}),
    "examples": [
      {"plain": plain[i], "swapped": swapped[i]}
      | {", ".join(ranks[n][i]): text for n, text in enumerate(five[i])}
      for i in list(five)[:3]
    ],
  }


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("--workdir", required=True)
  parser.add_argument("--split", default="val")
  parser.add_argument("--retrieved", action="store_true")
  arguments = parser.parse_args(argv)
  sgcap_jax.tune_process()
  try:
    run = experiment.open(arguments.workdir)
    if not isinstance(run, experiment.Run) or not run.config.train.focus:
      raise UserError(f"{arguments.workdir} was not trained to take a focus.")
    print(json.dumps(measure(run, arguments.split, arguments.retrieved), indent=1))
  except UserError as error:
    raise SystemExit(str(error)) from error


if __name__ == "__main__":
  main()
