"""The model card of an export, in Hugging Face's Markdown."""

import json
from collections.abc import Iterator, Mapping, Sequence

from ml_collections import ConfigDict

from sgcap_jax import metrics
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs.ancestry import Ancestor
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.runs.workdir import Checkpoint
from sgcap_jax._pipeline.sources.parsed import RunningParser
from sgcap_jax._pipeline.sources.perception import Perception

_DATA = {
  "coco": "captions in COCO's layout",
  "flickr": "captions in Flickr's layout",
  "custom": "its owner's own photographs and captions",
  "scenes": "drawn scenes of coloured shapes",
  "files": "annotated scene graphs",
}
_KEPT = {
  "model.safetensors": "The weights, which can reproduce training captions",
  "vocabulary.json": "The words of the training captions, and the graphs' labels",
  "word_vectors.npz": "Vectors of those words and labels",
  "graph_index.safetensors": "A feature vector of each of up to 32,768 training "
  "images, with all the objects, attributes and triples that its captions state",
  "document_frequencies.safetensors": "Each run of one to four words that the captions "
  "of two or more training images share, and its count",
  "trained_on.json": "Short hashes of the training photographs and of their names and "
  "captions, so that fine-tuning never scores them as held out",
  "parser/parser.json": "The parser's labels, and the ids, file names and hashes of "
  "the images that it saw or was kept from",
}
_KEPT_IF_FINE_TUNED = _KEPT | {
  "model.safetensors": "The weights, which can reproduce training captions, those of "
  "the earlier runs too",
  "vocabulary.json": "The words of its own and the earlier runs' training captions, "
  "and the graphs' labels",
  "graph_index.safetensors": _KEPT["graph_index.safetensors"]
  + ". No image of the earlier runs is among them",
  "trained_on.json": _KEPT["trained_on.json"] + ". Those of the earlier runs too",
  "ancestors.json": "The names of the earlier runs, as above",
  "parser/parser.json": "The parser's labels, and the COCO ids and hashes of the "
  "images that it saw",
}


def render(
  config: ConfigDict,
  files: Sequence[str],
  checkpoint: Checkpoint | None,
  scores: Mapping[str, Scores],
  parser: TrainedParser | None,
  ancestors: Sequence[Ancestor] = (),
) -> str:
  """`config` is the export's, and `scores` are by split."""
  pretrained = _pretrained(config, parser)
  kept = _KEPT_IF_FINE_TUNED if ancestors else _KEPT
  sections = [
    "\n".join(_metadata(ancestors)),
    f"# {'An image captioner' if checkpoint else 'A scene-graph parser'}",
    *_use(config, checkpoint, pretrained),
    "## Intended use",
    "Research, and drafts of descriptions of images like those that it was trained on. "
    "It can name things that are not there, and it repeats the biases of its data, "
    "such as guesses at people's age and gender. Do not rely on it where a mistake "
    "could harm someone.",
    "## Data and scores",
    f"It was trained on {_DATA[config.data.source]}, whose terms may apply to it.",
    *(_of_captioner(checkpoint, scores) if checkpoint else _of_parser(parser)),
    *_of_ancestors(ancestors),
    "## Pretrained weights",
    *(["These are not included. Each has its own terms."] if pretrained else ["None."]),
    "\n".join(f"- `{key}`: {_code(name)}" for key, name in pretrained.items()),
    "## What it keeps of the training data",
    "It holds no photograph, and no list of the captions.",
    _table(["File", "Holds"], [[f"`{x}`", kept[x]] for x in files if x in kept]),
  ]
  return "\n\n".join(filter(None, sections)) + "\n"


def _metadata(ancestors: Sequence[Ancestor]) -> Iterator[str]:
  """Hugging Face lists a model as a fine-tune of its `base_model`.

  So that is the nearest ancestor that came from there, and never a frozen backbone.
  """
  yield from ("---", "library_name: sgcap_jax", "pipeline_tag: image-to-text")
  if base := next((x.name for x in ancestors if x.commit), None):
    yield f"base_model: {json.dumps(base)}"
  yield "---"


def _of_ancestors(ancestors: Sequence[Ancestor]) -> Iterator[str]:
  if ancestors:
    yield "## Earlier runs"
    yield (
      "It was fine-tuned from these runs, the latest first. Its weights and its "
      "vocabulary come from their data too, whose terms may also apply to it."
    )
    yield "\n".join(f"{i}. {_of_ancestor(x)}" for i, x in enumerate(ancestors, 1))


def _of_ancestor(ancestor: Ancestor) -> str:
  if not ancestor.name:
    return "At least one earlier run, whose name was not recorded."
  name = _code(ancestor.name + (f"@{ancestor.commit}" if ancestor.commit else ""))
  if ancestor.source not in _DATA:
    return f"{name}, whose data and own earlier runs were not recorded."
  return f"{name}, which was trained on {_DATA[ancestor.source]}."


def _pretrained(config: ConfigDict, parser: TrainedParser | None) -> dict[str, str]:
  """The names of the networks that it runs, by their keys."""
  running = RunningParser(parser.settings) if parser else None
  if config.job == "parsing":
    names = running.pretrained() if running else {}
  else:
    sources = Perception(Sources.of(config), running).steps
    names = {key: name for x in sources for key, name in x.pretrained().items()}
  return {key: name for key, name in names.items() if name != "tiny"}


def _use(
  config: ConfigDict, checkpoint: Checkpoint | None, pretrained: Mapping[str, str]
) -> Iterator[str]:
  yield f"It is a {_code(config.model.target)}, and needs the `sgcap_jax` package."
  if checkpoint and "files" in (config.regions.source, config.graphs.source):
    yield (
      "It reads features or graphs from files, so it cannot caption a bare photograph. "
      "Fine-tune it with `--config.train.init_from=MODEL`."
    )
  else:
    local = (f" --config.{k}=WEIGHTS" for k, x in pretrained.items() if x[:2] == "./")
    command = f"sgcap {'caption' if checkpoint else 'parse'} --workdir=MODEL photo.jpg"
    yield f"```sh\n{command}{''.join(local)}\n```"
  yield "`MODEL` is this folder, or its name on Hugging Face."


def _of_captioner(
  checkpoint: Checkpoint, scores: Mapping[str, Scores]
) -> Iterator[str]:
  yield f"The weights are those of step {checkpoint.step:,} of `{checkpoint.stage}`."
  if not (first := next(iter(scores.values()), None)):
    yield "The run has stored no scores of the model as it is here."
    return
  if sizes := first.get("splits"):
    yield f"The training split has {sizes['train']:,} images."
  names = [x for x in metrics.SCORES if all(x in own for own in scores.values())]
  rows = [
    [split, f"{own['images']:,}", *(f"{own[x]:.3f}" for x in names)]
    for split, own in scores.items()
  ]
  yield _table(["Split", "Images", *names], rows)
  yield f"They were decoded with {_code(json.dumps(first['decoding']))}."


def _of_parser(parser: TrainedParser | None) -> Iterator[str]:
  scores = parser.scores if parser else {}
  recalls = [name.split("/") for name in scores if "R@" in name]
  tasks, measures = (dict.fromkeys(names) for names in zip(*recalls, strict=True))
  rows = [[x, *(f"{scores[f'{x}/{y}']:.3f}" for y in measures)] for x in tasks]
  yield (
    "These are its recalls of the test split's triples. `mR` is the mean over "
    "predicates, and with `ng` a pair of objects may have several predicates."
  )
  yield _table(["Task", *measures], rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
  lines = header, ["---"] * len(header), *rows
  return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(text: str) -> str:
  """A code span, in which Markdown and HTML stay text."""
  return f"`{' '.join(text.replace('`', ' ').split())}`"
