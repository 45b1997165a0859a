"""The COCO caption metrics, through pycocoevalcap."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sgcap_jax._errors import UserError, check_choice, some
from sgcap_jax._text import tokenizer
from sgcap_jax.metrics import _java

_log = logging.getLogger(__name__)
DEFAULT_METRICS = ("Bleu", "METEOR", "ROUGE_L", "CIDEr")
Tokenized = dict[Any, list[str]]


def _bleu(references: Tokenized, results: Tokenized) -> dict[str, float]:
  from pycocoevalcap.bleu.bleu import Bleu

  scores, _ = Bleu(4).compute_score(references, results, verbose=0)
  return {f"Bleu_{n}": score for n, score in enumerate(scores, 1)}


def _meteor(references: Tokenized, results: Tokenized) -> dict[str, float]:
  return {"METEOR": _java.meteor(references, results)}


def _rouge(references: Tokenized, results: Tokenized) -> dict[str, float]:
  from pycocoevalcap.rouge.rouge import Rouge

  return {"ROUGE_L": Rouge().compute_score(references, results)[0]}


def _cider(references: Tokenized, results: Tokenized) -> dict[str, float]:
  from pycocoevalcap.cider.cider import Cider

  if len(results) == 1:
    _log.warning("CIDEr weighs words by their rarity among images: on one, it is 0.")
  return {"CIDEr": Cider().compute_score(references, results)[0]}


def _spice(references: Tokenized, results: Tokenized) -> dict[str, float]:
  raise _java.UnavailableError("this version does not compute it")


_METRICS: dict[str, Callable[[Tokenized, Tokenized], dict[str, float]]] = {
  "Bleu": _bleu,
  "METEOR": _meteor,
  "ROUGE_L": _rouge,
  "CIDEr": _cider,
  "SPICE": _spice,
}
_SPELLINGS = (
  {name.lower(): name for name in _METRICS}
  | {f"bleu_{n}": "Bleu" for n in (1, 2, 3, 4)}
  | {"rouge": "ROUGE_L", "cider_d": "CIDEr"}
)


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
) -> dict[str, Any]:
  """Scores one caption for each image.

  Args:
    results: captions by image id, as plain text.
    references: the true captions by image id. Images without a result are ignored.
    metrics: any of `Bleu`, `METEOR`, `ROUGE_L` and `CIDEr`.

  Returns:
    The scores under pycocoevalcap's names; the count of `images`; the `tokenizer`,
    `official` where Java runs and otherwise `python`; and under `unavailable`, why
    each missing metric could not run.
  """
  names = metric_names(metrics)
  if not results:
    raise UserError("There are no captions to score.")
  if unknown := [image_id for image_id in results if not references.get(image_id)]:
    raise UserError(f"There are no references for images {some(unknown)}.")

  texts = [*results.values(), *(text for i in results for text in references[i])]
  try:
    tokenized, tokenizer_name = _java.official_tokens(texts), "official"
  except _java.UnavailableError as error:
    _log.warning("Using the Python tokeniser in place of the official one: %s.", error)
    tokenized, tokenizer_name = (
      [" ".join(tokenizer.tokenize(t)) for t in texts],
      "python",
    )
  stream = iter(tokenized)
  candidates = {image_id: [next(stream)] for image_id in results}
  truths = {i: list(itertools.islice(stream, len(references[i]))) for i in results}
  if wordless := [image_id for image_id in truths if not any(truths[image_id])]:
    raise UserError(f"The references of images {some(wordless)} hold no words.")

  scores: dict[str, Any] = {}
  unavailable = {}
  for name in names:
    try:
      scores |= {k: float(v) for k, v in _METRICS[name](truths, candidates).items()}
    except Exception as error:  # No metric may cost a finished run its other scores.
      unavailable[name] = str(error)
      _log.warning("%s is unavailable: %s.", name, error)
  details = {"images": len(results), "tokenizer": tokenizer_name}
  return scores | details | {"unavailable": unavailable}
