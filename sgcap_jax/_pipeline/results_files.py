"""Scores results files, and compares two systems' captions."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence

from etils.epath import Path

from sgcap_jax import _targets
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.runs import outputs
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._runtime import storage
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.data._captions import captions
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.metrics import (
  DEFAULT_METRICS,
  compare_captions,
  metric_names,
  score_captions,
)

File = str | os.PathLike[str]
PerImage = Mapping[str, Mapping[str, float]]  # scores by image id
References = Mapping[str, Sequence[str]]


class NotSavedError(UserError):
  """Raised when scores were computed but not saved. `scores` holds them."""

  scores: Scores


def score(
  results: File,
  references: File,
  metrics: Sequence[str] | str | None = None,
  *,
  per_image: File | None = None,
  tokenizer: Tokenizer | str | None = None,
  vectors: File | None = None,
  spice_jars: File | None = None,
) -> Scores:
  """Scores a results file, as `sgcap score` does.

  Args:
    results: the generated captions, in COCO's results format or another supported one.
    references: the true captions, in any format that training reads.
    metrics: by default BLEU, METEOR, ROUGE-L and CIDEr.
    per_image: a `.json` file for each image's scores.
    tokenizer: a tokeniser, or its `module:Class`, to replace the built-in tokeniser.
    vectors: a word2vec or GloVe file, for WMD.
    spice_jars: the folder of SPICE's extra jars.

  Example:
    experiment.score("run/results/test/captions.json", "photos/captions.csv", "CIDEr")
  """
  options = scoring_options(metrics, tokenizer, vectors, spice_jars)
  out = outputs.named_file("--per_image", per_image, ".json") if per_image else None
  if out in map(storage.absolute, (results, references)):
    raise UserError(f"--per_image would write over {out}, which is being scored.")
  candidates = captions.read_results(storage.absolute(results))
  truths = captions.read_references(storage.absolute(references))
  with naming([results], references):
    candidates = captions.by_reference_ids(candidates, truths)
    scores = score_captions(candidates, truths, per_image=bool(out), **options)
  try:
    if out:
      scorer = [type(options["tokenizer"]).__name__, scores["tokenizer"]]
      source = [list(candidates.items()), [truths[i] for i in candidates], scorer]
      _write_per_image(out, scores.pop("per_image"), source)
  except UserError as error:
    unsaved = NotSavedError(*error.args)
    unsaved.scores = scores
    raise unsaved from error
  return scores


def compare(
  systems: Sequence[Mapping[str, str]],
  references: References,
  options: Scores,
  examples: int,
) -> Scores:
  """Compares two systems' captions with a bootstrap significance test.

  It also lists up to `examples` images on which their CIDEr scores differ most.
  """
  a, b = (captions.by_reference_ids(system, references) for system in systems)
  tests = compare_captions(a, b, references, **options)
  if not examples:
    return tests
  cider = functools.partial(
    score_captions, metrics="CIDEr", per_image=True, tokenizer=options["tokenizer"]
  )
  per_image = [cider(x, references)["per_image"] for x in (a, b)]
  rows = [
    {
      "image_id": i,
      "a": a[i],
      "b": b[i],
      "CIDEr": [scores[i]["CIDEr"] for scores in per_image],
      "references": list(references[i]),
    }
    for i in a
    if a[i] != b[i]
  ]
  rows.sort(key=lambda row: -abs(row["CIDEr"][0] - row["CIDEr"][1]))
  return tests | {"examples": rows[:examples]}


def scoring_options(
  metrics: Sequence[str] | str | None,
  tokenizer: Tokenizer | str | None,
  vectors: File | None,
  spice_jars: File | None,
) -> Scores:
  """Validates scoring options, and returns them as `score_captions` keywords."""
  names = metric_names(DEFAULT_METRICS if metrics is None else metrics)
  if vectors and not storage.absolute(vectors).is_file():
    raise UserError(f"--vectors is {vectors}, which is not a file.")
  if isinstance(tokenizer, str):
    tokenizer = _build_tokenizer(tokenizer) if tokenizer else None
  return dict(
    metrics=names, tokenizer=tokenizer, vectors=vectors, spice_jars=spice_jars
  )


@contextlib.contextmanager
def naming(results: Sequence[File], references: File) -> Iterator[None]:
  """Prefixes any `UserError` in the block with the names of the files being scored."""
  try:
    yield
  except UserError as error:
    files = " and ".join(map(str, results))
    raise UserError(f"Scoring {files} against {references}: {error}") from error


def _build_tokenizer(target: str) -> Tokenizer:
  spec = {"target": target}
  kind = _targets.resolve(spec, "--tokenizer")
  if not (isinstance(kind, type) and issubclass(kind, Tokenizer)):
    raise UserError(
      f"--tokenizer={target} is no subclass of sgcap_jax.tokenizers.Tokenizer."
    )
  try:
    return kind()
  except TypeError as error:
    raise UserError(f"--tokenizer={target} cannot be built: {error}.") from error


def _write_per_image(file: Path, scores: PerImage, source: object) -> None:
  """Writes per-image scores, merging with earlier scores of the same captions."""
  rows = [{"image_id": coco.json_id(i), **row} for i, row in scores.items()]
  if outputs.is_earlier_output(file, source):
    pairs = list(zip(storage.read_json(file), rows, strict=True))
    if any(old | new != new | old for old, new in pairs):  # WMD with other vectors
      raise UserError(f"{file} has other scores of these captions. Name another file.")
    rows = [old | new for old, new in pairs]
  outputs.write(file, storage.json_text(rows).encode(), source)
