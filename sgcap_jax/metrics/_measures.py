"""Runs pycocoevalcap's scorers and tokeniser, and computes WMD with gensim.

BLEU and METEOR are not means over images, so their formulas are reimplemented here as
functions of summed per-image counts, which a bootstrap can resample.
"""

import contextlib
import contextvars
import dataclasses
import importlib.resources
import json
import logging
import math
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UnavailableError, UserError
from sgcap_jax._runtime import storage
from sgcap_jax._text import word_vectors
from sgcap_jax._text.english import STOP_WORDS

if TYPE_CHECKING:
  from sgcap_jax.metrics._meteor_process import CountingMeteor

_log = logging.getLogger(__name__)
Tokenized = dict[Hashable, list[str]]  # captions with spaces between words, by image
_TOKENIZER_JAR = "stanford-corenlp-3.4.1.jar"
# The jars that SPICE needs, by Maven coordinates. Nashorn is among them, since SPICE
# writes its results through JavaScript, which Java 15 and later lack.
_CORENLP = "edu.stanford.nlp:stanford-corenlp:3.6.0"
_ASM = ("asm", "asm-commons", "asm-tree", "asm-util")
SPICE_JARS = {
  _CORENLP: "stanford-corenlp-3.6.0.jar",
  f"{_CORENLP}:jar:models": "stanford-corenlp-3.6.0-models.jar",
  "org.openjdk.nashorn:nashorn-core:15.4": "nashorn-core-15.4.jar",
  **{f"org.ow2.asm:{name}:7.3.1": f"{name}-7.3.1.jar" for name in _ASM},
}
BLEU = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4")
# These are METEOR 1.5's parameters for English.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # exact, stem, synonym and phrase


@dataclasses.dataclass(frozen=True)
class Measure:
  """A metric's scores for one set of captions, with per-image counts to bootstrap."""

  scores: dict[str, float]
  per_image: dict[str, Sequence[float]]
  counts: np.ndarray  # [images, C]
  # This computes the scores from [..., C] sums of `counts` over images.
  from_totals: Callable[[np.ndarray], dict[str, np.ndarray]]

  @classmethod
  def mean(cls, name: str, values: Sequence[float]) -> "Measure":
    """Builds a `Measure` for a metric that is the mean of per-image `values`."""
    counts = np.column_stack([values, np.ones(len(values))])
    scores = {name: float(np.mean(values))}
    return cls(scores, {name: values}, counts, lambda x: {name: x[..., 0] / x[..., 1]})


def bleu(references: Tokenized, results: Tokenized) -> Measure:
  from pycocoevalcap.bleu.bleu_scorer import BleuScorer

  scorer = BleuScorer(n=4)
  for image_id, (caption,) in results.items():
    scorer += (caption, references[image_id])
  scores, per_image = scorer.compute_score(option="closest")

  counts = []
  for image in scorer.ctest:
    length = image["testlen"]
    _, closest = min((abs(other - length), other) for other in image["reflen"])
    counts.append([*image["correct"], *image["guess"], length, closest])
  scores, per_image = (dict(zip(BLEU, x, strict=True)) for x in (scores, per_image))
  return Measure(scores, per_image, np.array(counts), _bleu_from_totals)


def _bleu_from_totals(totals: np.ndarray) -> dict[str, np.ndarray]:
  precisions = (totals[..., :4] + 1e-15) / (totals[..., 4:8] + 1e-9)
  ratio = (totals[..., 8:9] + 1e-15) / (totals[..., 9:] + 1e-9)
  brevity = np.exp(np.minimum(1 - 1 / ratio, 0))
  scores = brevity * np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, 5))
  return dict(zip(BLEU, np.moveaxis(scores, -1, 0), strict=True))


_started = contextvars.ContextVar["CountingMeteor"]("meteor")


@contextlib.contextmanager
def meteor_started() -> Iterator[None]:
  """Starts METEOR's Java, which takes seconds to load, for every score in the block."""
  with contextlib.ExitStack() as stack:
    with contextlib.suppress(UnavailableError, OSError, ImportError):  # `meteor` tells.
      stack.callback(_started.reset, _started.set(stack.enter_context(_new_meteor())))
    yield


def _new_meteor() -> "contextlib.closing[CountingMeteor]":
  from sgcap_jax.metrics._meteor_process import CountingMeteor

  _require_java()
  return contextlib.closing(CountingMeteor())


def meteor(references: Tokenized, systems: Sequence[Tokenized]) -> list[Measure]:
  """Computes METEOR 1.5 for all systems in one Java process."""
  with contextlib.ExitStack() as stack:
    scorer = _started.get(None) or stack.enter_context(_new_meteor())
    return [_meteor_measure(*scorer.measure(references, x)) for x in systems]


def _meteor_measure(scores: tuple[float, list[float]], counts: np.ndarray) -> Measure:
  """Builds a `Measure` from METEOR's scores and its per-image match `counts`.

  Columns 0-19 are (caption, best reference) pairs: words, function words, and matched
  content and function words for each of 4 match types. Column 20 counts the chunks,
  and columns 21-22 the matched words of the caption and of the reference.
  """
  score, per_image = scores
  is_perfect = (counts[:, 21:] == counts[:, :2]).all(axis=1) & (counts[:, 20] == 1)
  counts[is_perfect, 20] = 0
  return Measure({"METEOR": score}, {"METEOR": per_image}, counts, _meteor_from_totals)


def _meteor_from_totals(totals: np.ndarray) -> dict[str, np.ndarray]:
  def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / np.where(b > 0, b, 1)

  words, function = totals[..., :2], totals[..., 2:4]
  matches = _STAGE_WEIGHTS @ totals[..., 4:20].reshape(*totals.shape[:-1], 4, 4)
  matched = _DELTA * matches[..., :2] + (1 - _DELTA) * matches[..., 2:]
  shares = divide(matched, _DELTA * (words - function) + (1 - _DELTA) * function)
  precision, recall = np.moveaxis(shares, -1, 0)
  mean = divide(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
  fragmentation = divide(totals[..., 20], totals[..., 21:].mean(axis=-1))
  return {"METEOR": mean * (1 - _GAMMA * fragmentation**_BETA)}


def rouge(references: Tokenized, results: Tokenized) -> Measure:
  from pycocoevalcap.rouge.rouge import Rouge

  return Measure.mean("ROUGE_L", Rouge().compute_score(references, results)[1])


def cider(references: Tokenized, results: Tokenized) -> Measure:
  from pycocoevalcap.cider.cider import Cider

  if len(results) == 1:
    _log.warning("CIDEr weighs words by their rarity among images: on one, it is 0.")
  return Measure.mean("CIDEr", Cider().compute_score(references, results)[1])


def wmd(references: Tokenized, results: Tokenized, file: Path | None) -> Measure:
  """Scores exp(-d), where d is the Word Mover's Distance to the nearest reference.

  This follows Kilickaya et al. 2017. The word vectors are not normalised, since that
  would keep every score above exp(-2).
  """
  if file is None:
    raise UnavailableError("it needs word vectors: --vectors, or evaluate.vectors")
  from gensim import models

  by_image = *references.values(), *results.values()
  wanted = {x for texts in by_image for x in " ".join(texts).split()} - STOP_WORDS
  rows, vectors = word_vectors.read_rows(file, wanted, first=1)
  if not rows:
    raise UnavailableError(f"{file} has no word of these captions")
  table = models.KeyedVectors(vectors.shape[1])
  table.add_vectors(list(rows), vectors[list(rows.values())])

  def similarity(*texts: str) -> float:
    a, b = ([word for word in text.split() if word in rows] for text in texts)
    if not (a and b):
      return 0.0
    distance = table.wmdistance(a, b, norm=False)
    # gensim returns infinity if all the words share the same vector.
    return math.exp(-distance) if math.isfinite(distance) else 1.0

  scores = [max(similarity(*results[i], x) for x in references[i]) for i in results]
  return Measure.mean("WMD", scores)


def spice(references: Tokenized, results: Tokenized, jars: Path | None) -> Measure:
  """Runs the jar of SPICE (Anderson et al. 2016).

  Its Python wrapper is not used, since that would download into site-packages.
  """
  folder = pathlib.Path(jars) if jars else default_folder()
  if lacking := missing(folder):
    raise UnavailableError(
      f"{folder} lacks the Maven artifacts {', '.join(lacking)}. Fetch them with "
      "tools/fetch_spice.py or metrics.fetch_spice(), or name their folder: "
      "--spice_jars, evaluate.spice_jars"
    )
  main_jar = importlib.resources.files("pycocoevalcap.spice") / "spice-1.0.jar"
  others = (folder / name for name in SPICE_JARS.values())
  classes = os.pathsep.join(map(str, [main_jar, *others]))
  entries = [
    {"image_id": row, "test": caption, "refs": references[image_id]}
    for row, (image_id, (caption,)) in enumerate(results.items())
  ]
  with tempfile.TemporaryDirectory() as scratch:
    source, output = (pathlib.Path(scratch, name) for name in ("in.json", "out.json"))
    source.write_text(json.dumps(entries))
    # Without -cache, SPICE needs neither LMDB's native library nor Java's internals.
    arguments = [str(source), "-out", str(output), "-silent"]
    _run_java(["-Xmx8G", "-cp", classes, "edu.anu.spice.SpiceScorer", *arguments])
    rows = json.loads(output.read_bytes())
  scores = {int(row["image_id"]): row["scores"]["All"]["f"] for row in rows}
  return Measure.mean("SPICE", [scores[row] or 0.0 for row in range(len(entries))])


def default_folder() -> pathlib.Path:
  return storage.cache_dir() / "spice"


def missing(folder: pathlib.Path) -> list[str]:
  return [jar for jar, name in SPICE_JARS.items() if not (folder / name).is_file()]


def fetch_spice(folder: str | os.PathLike[str] | None = None) -> pathlib.Path:
  """Downloads with Maven the jars that SPICE needs, about 380 MB, unless it has them.

  A jar takes its place only once it is whole, and matches its checksum.

  Args:
    folder: where to put them. By default, the cache in which scoring looks.

  Returns:
    The folder.

  Raises:
    UserError: if Maven is not installed, or fails.
  """
  folder = pathlib.Path(folder or default_folder()).expanduser().resolve()
  for jar in missing(folder):
    if not (maven := shutil.which("mvn")):
      lacking = "\n  ".join(missing(folder))
      raise UserError(
        f"Install Maven, or put these in {folder} by other means:\n  {lacking}"
      )
    _log.info("Fetching %s", jar)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
      command = [maven, "--batch-mode", "--quiet", "--strict-checksums"]
      command += ["dependency:copy", f"-Dartifact={jar}", "-DoutputDirectory=."]
      done = subprocess.run(command, cwd=scratch, capture_output=True, errors="replace")
      if done.returncode:
        log = done.stdout + done.stderr
        raise UserError(f"Maven could not fetch {jar}.\n{log}".strip())
      pathlib.Path(scratch, SPICE_JARS[jar]).replace(folder / SPICE_JARS[jar])
  return folder


def _require_java() -> None:
  if shutil.which("java") is None:
    raise UnavailableError("it needs Java, and there is no `java` on the PATH")


def _run_java(arguments: Sequence[str], text: str = "") -> str:
  _require_java()
  try:
    return subprocess.check_output(
      ["java", *arguments], input=text, stderr=subprocess.PIPE, encoding="utf-8"
    )
  except (OSError, UnicodeError, subprocess.CalledProcessError) as error:
    log = str(getattr(error, "stderr", None) or error).strip()
    causes = [line for line in log.splitlines() if re.search("Exception|Error", line)]
    raise UnavailableError(f"Java failed: {[log, *causes][-1]:.300}") from error


def official_tokens(captions: Sequence[str]) -> list[str]:
  """Runs COCO's tokeniser jar directly, as its wrapper writes into site-packages."""
  from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS

  jar = importlib.resources.files("pycocoevalcap.tokenizer").joinpath(_TOKENIZER_JAR)
  command = ["-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer"]
  # Any kind of line break in a caption would shift all the later ones.
  text = "".join(" ".join(caption.split()) + "\n" for caption in captions)
  output = _run_java([*command, "-preserveLines", "-lowerCase"], text)
  lines = output.removesuffix("\n").split("\n")
  if len(lines) != len(captions):
    raise UnavailableError(f"it made {len(lines)} lines of {len(captions)} captions")
  return [
    " ".join(token for token in line.rstrip().split(" ") if token not in PUNCTUATIONS)
    for line in lines
  ]
