"""Scores captions as text, with the COCO metrics and WMD."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sgcap_jax import _files
from sgcap_jax._errors import UnavailableError, UserError, check_choice, some
from sgcap_jax._text import tokenizer
from sgcap_jax.metrics import _java, _measures, _spice, _wmd
from sgcap_jax.metrics._measures import Measure, Tokenized

_log = logging.getLogger(__name__)
DEFAULT_METRICS = ("Bleu", "METEOR", "ROUGE_L", "CIDEr")
_METRICS = (*DEFAULT_METRICS, "SPICE", "WMD")
SCORES = (*_measures.BLEU, *_METRICS[1:])
_SPELLINGS = (
  {name.lower(): name for name in _METRICS}
  | {f"bleu_{n}": "Bleu" for n in (1, 2, 3, 4)}
  | {"rouge": "ROUGE_L", "cider_d": "CIDEr"}
)
_DANGLING = (
  *("a", "an", "the", "in", "for", "at", "of", "with", "before", "after", "on", "upon"),
  *("near", "to", "is", "are", "am"),
)
Place = str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class Measured:
  captions: dict[Any, str]  # tokenised
  measures: dict[str, Measure]
  tokenizer: str
  unavailable: dict[str, str]

  def scores(self) -> dict[str, Any]:
    captions = [tuple(text.split()) for text in self.captions.values()]
    # The tokeniser takes "a." for an initial, and leaves it its stop.
    dangling = sum(words[-1].rstrip(".") in _DANGLING for words in captions if words)
    return {
      k: float(v) for x in self.measures.values() for k, v in x.scores.items()
    } | {
      "dangling": dangling / len(captions),
      "distinct_captions": len(set(captions)) / len(captions),
      "distinct_words": len({word for words in captions for word in words}),
      "images": len(captions),
      "tokenizer": self.tokenizer,
      "unavailable": self.unavailable,
    }

  def per_image(self) -> dict[Any, dict[str, float]]:
    columns = {k: v for x in self.measures.values() for k, v in x.per_image.items()}
    return {
      image_id: {name: float(column[row]) for name, column in columns.items()}
      for row, image_id in enumerate(self.captions)
    }


def metric_names(names: Sequence[str]) -> list[str]:
  """The standard spellings, without repeats."""
  known = [_SPELLINGS.get(n.strip().lower().replace("-", "_"), n) for n in names]
  for name in known or [""]:
    check_choice("The metric", name, _METRICS)
  return list(dict.fromkeys(known))


def score_captions(
  results: Mapping[Any, str],
  references: Mapping[Any, Sequence[str]],
  metrics: Sequence[str] = DEFAULT_METRICS,
  *,
  vectors: Place = None,
  spice_jars: Place = None,
  per_image: bool = False,
) -> dict[str, Any]:
  """Scores one caption for each image.

  Args:
    results: captions by image id, as plain text.
    references: the true captions by image id. Images without a result are ignored.
    metrics: any of `Bleu`, `METEOR`, `ROUGE_L`, `CIDEr`, `SPICE` and `WMD`.
    vectors: a word2vec or GloVe file, for WMD.
    spice_jars: the folder of SPICE's extra jars, if they are not in the cache.
    per_image: adds each image's scores, by its id, under `per_image`.

  Returns:
    The scores under pycocoevalcap's names; the shares of `dangling` and of
    `distinct_captions`; the counts of `distinct_words` and `images`; the `tokenizer`,
    `official` where Java runs and otherwise `python`; and under `unavailable`, why
    each missing metric could not run.
  """
  (found,) = measure([results], references, metrics, vectors, spice_jars)
  return found.scores() | ({"per_image": found.per_image()} if per_image else {})


def measure(
  systems: Sequence[Mapping[Any, str]],
  references: Mapping[Any, Sequence[str]],
  metrics: Sequence[str],
  vectors: Place,
  spice_jars: Place,
) -> list[Measured]:
  """Of each system's results. All are for the same images."""
  names = metric_names(metrics)
  if not (ids := list(systems[0])):
    raise UserError("There are no captions to score.")
  if unknown := [image_id for image_id in ids if not references.get(image_id)]:
    raise UserError(f"There are no references for images {some(unknown)}.")

  texts = [results[i] for results in systems for i in ids]
  texts += [text for i in ids for text in references[i]]
  tokenized, tokenizer_name = _tokenize(texts)
  stream = iter(tokenized)
  candidates = [{image_id: [next(stream)] for image_id in ids} for _ in systems]
  truths = {i: list(itertools.islice(stream, len(references[i]))) for i in ids}
  if wordless := [image_id for image_id in truths if not any(truths[image_id])]:
    raise UserError(f"The references of images {some(wordless)} hold no words.")

  file, jars = (_files.absolute(str(x)) if x else None for x in (vectors, spice_jars))
  functions: dict[str, Callable[[Tokenized, Tokenized], Measure]] = {
    "Bleu": _measures.bleu,
    "ROUGE_L": _measures.rouge,
    "CIDEr": _measures.cider,
    "SPICE": functools.partial(_spice.measure, jars=jars),
    "WMD": functools.partial(_wmd.measure, file=file),
  }
  measures, unavailable = {}, {}
  for name in names:
    try:
      if name == "METEOR":
        measures[name] = _measures.meteor(truths, candidates)
      else:
        measures[name] = [functions[name](truths, own) for own in candidates]
    except Exception as error:  # No metric may cost a finished run its other scores.
      unavailable[name] = str(error).removesuffix(".")
      _log.warning("%s is unavailable: %s.", name, unavailable[name])
  return [
    Measured(
      {image_id: text for image_id, (text,) in own.items()},
      {name: found[number] for name, found in measures.items()},
      tokenizer_name,
      unavailable,
    )
    for number, own in enumerate(candidates)
  ]


def _tokenize(texts: list[str]) -> tuple[list[str], str]:
  try:
    return _java.official_tokens(texts), "official"
  except UnavailableError as error:
    _log.warning("Using the Python tokeniser in place of the official one: %s.", error)
    return [" ".join(tokenizer.tokenize(text)) for text in texts], "python"
