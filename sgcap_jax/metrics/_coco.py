"""Scores captions as text with the COCO metrics and WMD, and compares two systems."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from sgcap_jax._errors import UnavailableError, UserError, check_choice, some
from sgcap_jax._runtime import storage
from sgcap_jax._text import markers
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.metrics import _inputs, _measures
from sgcap_jax.metrics._inputs import Captions
from sgcap_jax.metrics._measures import Measure, Tokenized

_log = logging.getLogger(__name__)
DEFAULT_METRICS = ("Bleu", "METEOR", "ROUGE_L", "CIDEr")
_METRICS = (*DEFAULT_METRICS, "SPICE", "WMD")
SCORES = (*_measures.BLEU, *_METRICS[1:])
_ENGLISH_ONLY = ("METEOR", "SPICE")
_SPELLINGS = (
  {name.lower(): name for name in _METRICS}
  | {f"bleu_{n}": "Bleu" for n in (1, 2, 3, 4)}
  | {"rouge": "ROUGE_L", "cider_d": "CIDEr"}
)
_DANGLING_WORDS = (
  *("a", "an", "the", "in", "for", "at", "of", "with", "before", "after", "on", "upon"),
  *("near", "to", "is", "are", "am"),
)
# These errors, such as Java missing, skip one metric and let the others run.
_UNAVAILABLE = (UnavailableError, UserError, OSError, ImportError)
_RESAMPLES = 10_000
_INTERVAL = [(1 - 0.95) / 2, (1 + 0.95) / 2]  # the quantiles that enclose 95%
_DRAWS_AT_ONCE = 1_000_000
OptionalPath = str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class SystemScores:
  """One captioning system's tokenised captions, and its results on each metric."""

  captions: dict[Hashable, str]
  measures: dict[str, Measure]
  method: dict[str, object]  # the tokeniser, the missing metrics, and any notes

  def scores(self) -> dict[str, Any]:
    captions = [tuple(text.split()) for text in self.captions.values()]
    # Strip ".", since the tokeniser reads a final "a." as an initial and keeps its dot.
    dangling = sum(x[-1].rstrip(".") in _DANGLING_WORDS for x in captions if x)
    return {
      **{k: float(v) for x in self.measures.values() for k, v in x.scores.items()},
      "dangling": dangling / len(captions),
      "distinct_captions": len(set(captions)) / len(captions),
      "distinct_words": len({word for words in captions for word in words}),
      "images": len(captions),
      **self.method,
    }

  def per_image(self) -> dict[Hashable, dict[str, float]]:
    columns = {k: v for x in self.measures.values() for k, v in x.per_image.items()}
    return {
      image_id: {name: float(column[row]) for name, column in columns.items()}
      for row, image_id in enumerate(self.captions)
    }


def metric_names(names: str | Iterable[str]) -> list[str]:
  """Returns the standard spellings of metrics, in the given order and without repeats.

  Args:
    names: a list, or one string with commas. Letter case does not count, and `Bleu_4`,
      `ROUGE` and `CIDEr-D` stand for `Bleu`, `ROUGE_L` and `CIDEr`.

  Raises:
    UserError: if a name is unknown, or there is none.
  """
  names = names.split(",") if isinstance(names, str) else map(str, names)
  known = [_SPELLINGS.get(n.strip().lower().replace("-", "_"), n) for n in names]
  for name in known or [""]:
    check_choice("The metric", name, _METRICS)
  return list(dict.fromkeys(known))


def score_captions(
  results: Captions,
  references: Captions,
  metrics: str | Sequence[str] = DEFAULT_METRICS,
  *,
  tokenizer: Tokenizer | None = None,
  vectors: OptionalPath = None,
  spice_jars: OptionalPath = None,
  per_image: bool = False,
) -> dict[str, Any]:
  """Scores one caption for each image.

  Args:
    results: captions by image id, as plain text. Each may be in a list of one.
    references: the true caption or captions by image id. Images without a result are
      ignored.
    metrics: any of `Bleu`, `METEOR`, `ROUGE_L`, `CIDEr`, `SPICE` and `WMD`.
    tokenizer: by default `UnicodeTokenizer`. Ours leave English to the official
      tokeniser, and a class of your own cuts all text.
    vectors: a word2vec or GloVe file, for WMD.
    spice_jars: the folder of SPICE's extra jars, if they are not in the cache.
    per_image: adds each image's scores, by its id, under `per_image`.

  Returns:
    The scores under pycocoevalcap's names; the shares of `dangling` and of
    `distinct_captions`; the counts of `distinct_words` and `images`; the `tokenizer`
    that cut the text, and the given one's `tokenizer_target`; under `unavailable`,
    why each missing metric could not run; and `notes`, if a score needs any.

  Example:
    results = {1: "a man riding a red bike", 2: "dog dog"}
    truths = {1: ["a man riding a bike"], 2: ["a dog on a sofa", "the dog sleeps"]}
    scores = metrics.score_captions(results, truths, ["Bleu", "CIDEr"])
    print(scores["Bleu_4"], scores["CIDEr"])
  """
  systems = [_inputs.one_caption_each(results)]
  (scored,) = measure(systems, references, metrics, vectors, spice_jars, tokenizer)
  return scored.scores() | ({"per_image": scored.per_image()} if per_image else {})


def measure(
  systems: Sequence[dict[Hashable, str]],
  references: Captions,
  metrics: str | Sequence[str],
  vectors: OptionalPath,
  spice_jars: OptionalPath,
  tokenizer: Tokenizer | None = None,
) -> list[SystemScores]:
  """Scores the captions of each of `systems`, which must all cover the same images."""
  names = metric_names(metrics)
  written = _inputs.references_of(references, systems[0])
  tokenizer = _inputs.tokenizer_or_default(tokenizer)
  words = _inputs.tokenize(systems, written, tokenizer)
  candidates, truths = words.systems, words.references
  if wordless := [image_id for image_id in truths if not any(truths[image_id])]:
    raise UserError(f"The references of images {some(wordless)} hold no words.")

  file, jars = (storage.absolute(str(x)) if x else None for x in (vectors, spice_jars))
  functions: dict[str, Callable[[Tokenized, Tokenized], Measure]] = {
    "Bleu": _measures.bleu,
    "ROUGE_L": _measures.rouge,
    "CIDEr": _measures.cider,
    "SPICE": functools.partial(_measures.spice, jars=jars),
    "WMD": functools.partial(_measures.wmd, file=file),
  }
  measures, unavailable = {}, {}
  for name in names:
    try:
      if name in _ENGLISH_ONLY and words.is_english is False:
        raise UnavailableError("it is for English, which the references are not in")
      if name == "METEOR":
        measures[name] = _measures.meteor(truths, candidates)
      else:
        measures[name] = [functions[name](truths, captions) for captions in candidates]
    except _UNAVAILABLE as error:
      unavailable[name] = str(error).removesuffix(".")
      _log.warning("%s is unavailable: %s.", name, unavailable[name])
  texts = [list(x.values()) for x in systems]
  notes = [
    f"The {side} hold start or end markers, which are scored as words: {some(seen)}. "
    "Remove them for scores that compare with others'."
    for side, groups in (("results", texts), ("references", written.values()))
    if (seen := markers.find(itertools.chain(*groups)))
  ]
  if words.is_english is None:
    doubt = "is for English, and the references may not all be in English."
    notes += [f"{name} {doubt}" for name in measures if name in _ENGLISH_ONLY]
  for note in notes:
    _log.warning("%s", note)
  method: dict[str, object] = {
    "tokenizer": words.tokenizer_name,
    "tokenizer_target": _inputs.target(tokenizer),
    "unavailable": unavailable,
    **({"notes": notes} if notes else {}),
  }
  return [
    SystemScores(
      {image_id: text for image_id, (text,) in captions.items()},
      {name: by_system[number] for name, by_system in measures.items()},
      method,
    )
    for number, captions in enumerate(candidates)
  ]


def compare_captions(
  a: Captions,
  b: Captions,
  references: Captions,
  metrics: str | Sequence[str] = DEFAULT_METRICS,
  *,
  tokenizer: Tokenizer | None = None,
  vectors: OptionalPath = None,
  spice_jars: OptionalPath = None,
  seed: int = 0,
) -> dict[str, Any]:
  """Tests whether two systems' scores differ, by a paired bootstrap (Koehn 2004).

  Args:
    a: one system's caption for each image id, as the `results` of `score_captions`.
    b: the other system's, for the same images.
    references: the true caption or captions by image id.
    metrics: as for `score_captions`.
    tokenizer: as for `score_captions`.
    vectors: a word2vec or GloVe file, for WMD.
    spice_jars: the folder of SPICE's extra jars, if they are not in the cache.
    seed: decides the 10,000 resamples.

  Returns:
    Under each metric's name, the scores `a` and `b`, their `difference` a - b, its 95%
    `interval`, the two-sided `p`, and which is `better` if the interval excludes 0.

  Example:
    truths = {1: "a man rides a bike", 2: "a dog on a sofa", 3: "two cats sleep"}
    a = {1: "a man rides", 2: "a dog", 3: "two cats"}
    b = {1: "a man", 2: "a cat", 3: "a bike"}
    found = metrics.compare_captions(a, b, truths, ["CIDEr"])["CIDEr"]
    print(found["difference"], found["interval"], found["p"])
  """
  a, b = _inputs.one_caption_each(a), _inputs.one_caption_each(b)
  for name, captions, other in (("first", a, b), ("second", b, a)):
    if extra := [image_id for image_id in captions if image_id not in other]:
      raise UserError(
        f"Only the {name} has images {some(extra)}. Compare results on the same images."
      )
  if len(a) == 1:
    raise UserError("A comparison needs more than one image.")
  systems = [{image_id: a[image_id] for image_id in sorted(a, key=str)}, b]
  first, second = measure(systems, references, metrics, vectors, spice_jars, tokenizer)
  verdicts: dict[str, Any] = {}
  for name in first.measures:
    verdicts |= bootstrap(first.measures[name], second.measures[name], seed)
  return verdicts | {"images": len(a), "resamples": _RESAMPLES} | first.method


def bootstrap(a: Measure, b: Measure, seed: int) -> dict[str, dict[str, Any]]:
  """Runs a paired bootstrap over images. Returns each score's interval and p-value."""
  rng = np.random.default_rng(seed)
  images = len(a.counts)
  parts = []
  for start in range(0, _RESAMPLES, step := max(1, _DRAWS_AT_ONCE // images)):
    draws = rng.integers(images, size=(min(step, _RESAMPLES - start), images))
    times = np.array([np.bincount(row, minlength=images) for row in draws], float)
    scores_a, scores_b = (x.from_totals(times @ x.counts) for x in (a, b))
    parts.append({name: scores_a[name] - scores_b[name] for name in scores_a})

  def verdict(name: str) -> dict[str, Any]:
    resampled = np.concatenate([part[name] for part in parts])
    low, high = np.quantile(resampled, _INTERVAL).tolist()
    # The two-sided p is twice the share of differences on the rarer side of 0.
    rarer_side = min(np.sum(resampled <= 0), np.sum(resampled >= 0))
    return {
      "a": a.scores[name],
      "b": b.scores[name],
      "difference": a.scores[name] - b.scores[name],
      "interval": [low, high],
      "p": min(1.0, 2 * (1 + int(rarer_side)) / (1 + _RESAMPLES)),
      "better": "a" if low > 0 else "b" if high < 0 else None,
    }

  return {name: verdict(name) for name in a.scores}
