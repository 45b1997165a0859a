"""Exports a run's model and model card, without its owner's local paths."""

import copy
import dataclasses
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import jax
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import metrics
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import peft_files
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import Sources, is_pretrained
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.prepare import leaks
from sgcap_jax._pipeline.runs import ancestry, exports, image_hashes, outputs, workdir
from sgcap_jax._pipeline.runs.ancestry import Ancestor
from sgcap_jax._pipeline.runs.captioner_files import CaptionerFiles
from sgcap_jax._pipeline.runs.description import Description, Seal
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._pipeline.runs.parser import RunningParser, TrainedParser
from sgcap_jax._pipeline.runs.workdir import Checkpoint, Workdir
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.vision import _weights

_log = logging.getLogger(__name__)
_CARD = "README.md"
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
  "spelling.json": "How those words are capitalised, and the pairs of them that have "
  "their own capitals or punctuation, such as names. A pair may come from one caption",
  "word_vectors.npz": "Vectors of those words and labels",
  "graph_index.safetensors": "A feature vector of each of up to 32,768 training "
  "images, with all the objects, attributes and triples that its captions state",
  "grounder.safetensors": "The commonest nouns, attributes and predicates of the "
  "training captions, and the weights that find them. It has no image's own features "
  "or tuples, though with few images a word may come from just one",
  "document_frequencies.safetensors": "Each run of one to four words that the captions "
  "of two or more training images share, and its count",
  "trained_on.json": "Short hashes of the training photographs and of their names and "
  "captions, so that fine-tuning never scores them as held out",
  peft_files.FILES[1]: "The same weights",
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
  "grounder.safetensors": _KEPT["grounder.safetensors"]
  + ". It may be an earlier run's",
  "ancestors.json": "The names of the earlier runs, as above",
  "parser/parser.json": "The parser's labels, and the COCO ids and hashes of the "
  "images that it saw",
}


def write(model: TrainedModel, out: Path, peft: bool = False) -> dict[str, object]:
  """Builds the export in a scratch folder, and then copies it to `out`."""
  sources = None if model.is_parser else model.settings.sources
  if sources and sources.is_untrained:
    raise UserError(
      f"{model.folder.path} had no training image, so it has nothing to export. "
      "`sgcap caption` without --workdir runs the same model."
    )
  if peft and not (sources and sources.is_pretrained):
    raise UserError(
      f"Only a pretrained captioner has an adapter for PEFT, and {model.folder.path} "
      "holds another model."
    )
  with tempfile.TemporaryDirectory(prefix="sgcap-export-") as scratch:
    files = _build(model, Workdir(Path(scratch)), peft)
    outputs.deliver(Path(scratch), files, out)
  size = sum((out / name).stat().length for name in files)
  return {"folder": str(out), "files": files, "bytes": size}


def _build(model: TrainedModel, target: Workdir, peft: bool) -> list[str]:
  """Writes the export's files into `target`, and returns their names.

  The JSON file that lists the others is written last, to mark the export as complete.
  """
  run, chosen, parser = model.folder, model.chosen, model.parser
  config, out = _without_paths(model.config), target.path
  # A fingerprint's inputs include private file names, so only its settings are kept.
  fingerprints = {
    name: Fingerprint(x.settings, {})
    for name, x in run.fingerprints().items()
    if name != "vectors"
  }
  ancestors, hashes, scores = [], {}, {}
  if chosen:
    ancestors = ancestry.ancestors_of(run)
    scores, index = _scores(run, chosen), run.graph_index()
    if (
      index and ancestors and (kept := _without_ancestors_rows(index, run)) is not index
    ):
      settings = fingerprints["graphs"].settings | {"index": kept.checksum}
      fingerprints["graphs"], scores, index = Fingerprint(settings, {}), {}, kept
    trained_on = leaks.trained_on(run, run.sources())
    ngrams = run.frequencies() if run.has_frequencies() else None
    beside = CaptionerFiles(
      run.lexicon(), trained_on, ngrams, index, run.grounder(), run.spelling()
    )
    beside.save(target)
    storage.write_bytes(
      file := out / _weights.WEIGHTS, _weights.to_bytes(model.params())
    )
    hashes = beside.hashes() | {file.name: digests.joined([file], None)}
  if parser:
    parser = _without_names(parser) if ancestors else parser
    parser = dataclasses.replace(parser, config=_without_paths(parser.config))
    parser.save(target.parser)
    hashes[target.parser.name] = parser.checksum
  seal, code = Seal(configs.sealed(config), hashes), run.description().code
  target.describe(config, Description(fingerprints, seal, "last", code))
  ancestry.save(ancestors, target)
  files = [name for name in exports.FILES if (out / name).exists()]
  if peft:
    peft_files.write(config, model.params(), out)
  others = [*peft_files.FILES] if peft else []
  text = _card(config, files + others, chosen, scores, parser, ancestors)
  storage.write_text(out / _CARD, text)
  manifest = dict(format_version=exports.FORMAT_VERSION, files=files)
  manifest["checkpoint"] = chosen and chosen._asdict()
  storage.write_json(out / workdir.MANIFEST, manifest)
  return [*files, *others, _CARD, workdir.MANIFEST]


def _without_ancestors_rows(index: GraphIndex, run: Workdir) -> GraphIndex:
  """Drops the images of earlier runs from a fine-tuned run's retrieval index.

  Older releases copied those images into the index when fine-tuning.
  """
  kept = index.first(int(run.frequencies().images))
  if left_out := len(index.features) - len(kept.features):
    _log.warning(
      "The run's index has %d images of the runs that it was fine-tuned from, and the "
      "export leaves them out. Its graphs and captions can therefore differ from the "
      "workdir's, and its card has no scores. Fine-tune again to get a model with "
      "scores of its own.",
      left_out,
    )
  return kept


def _without_names(parser: TrainedParser) -> TrainedParser:
  """Drops a parser's lists of file names, which may reveal an earlier run's data."""
  hashes = [x for x in parser.seen if x.startswith(image_hashes.PHOTO)]
  return dataclasses.replace(parser, held_out=(), seen=hashes)


def _without_paths(config: ConfigDict) -> ConfigDict:
  """Clears a config's local paths. Weight and task files become `./NAME` instead."""
  config = copy.deepcopy(config)
  for key, value in configs.flatten(config.to_dict()).items():
    effects = schema.lookup(key, config.job).effects
    if Effect.PATH in effects:
      config.update_from_flattened_dict({key: None})
    elif any(map(_is_path, jax.tree.leaves(value))):
      if not (Effect.NETWORK in effects or ".task." in key) or isinstance(value, list):
        raise UserError(
          f"{key} is {value}, a path on this machine, which the model needs and an "
          "export cannot hold. Share the workdir, with that file."
        )
      config.update_from_flattened_dict({key: f"./{Path(value).name}"})
  return config


def _is_path(value: object) -> bool:
  return isinstance(value, str) and (
    os.path.isabs(os.path.expanduser(value)) or storage.is_remote(value)
  )


def _scores(run: Workdir, chosen: Checkpoint) -> dict[str, Scores]:
  """Reads, by split, the scores that the run has stored for this checkpoint."""
  by_split = {}
  for split in ("val", "test"):
    if (file := run.results(split) / outputs.SCORES).exists():
      with storage.parsing_json(file) as scores:
        scored = scores["checkpoint"]
        if (scored["stage"], scored["step"]) == chosen[:2]:
          by_split[split] = scores
  return by_split


def _card(
  config: ConfigDict,
  files: Sequence[str],
  checkpoint: Checkpoint | None,
  scores: Mapping[str, Scores],
  parser: TrainedParser | None,
  ancestors: Sequence[Ancestor] = (),
) -> str:
  """Writes the model card in Markdown, from the export's config and scores by split."""
  pretrained = _pretrained(config, parser)
  kept = _KEPT_IF_FINE_TUNED if ancestors else _KEPT
  sections = [
    "\n".join(_metadata(config, ancestors)),
    f"# {'An image captioner' if checkpoint else 'A scene-graph parser'}",
    *_usage(config, checkpoint, pretrained),
    *_adapter_section(config, files),
    "## Intended use",
    "Research, and drafts of descriptions of images like those that it was trained on. "
    "It can name things that are not there, and it repeats the biases of its data, "
    "such as guesses at people's age and gender. Do not rely on it where a mistake "
    "could harm someone.",
    "## Data and scores",
    f"It was trained on {_DATA[config.data.source]}, whose terms may apply to it.",
    *(_captioner_scores(checkpoint, scores) if checkpoint else _parser_scores(parser)),
    *_ancestors_section(ancestors),
    "## Pretrained weights",
    *(["These are not included. Each has its own terms."] if pretrained else ["None."]),
    "\n".join(f"- `{key}`: {_code(name)}" for key, name in pretrained.items()),
    "## What it keeps of the training data",
    "It holds no photograph, and no list of the captions.",
    _table(["File", "Holds"], [[f"`{x}`", kept[x]] for x in files if x in kept]),
  ]
  return "\n\n".join(filter(None, sections)) + "\n"


def _metadata(config: ConfigDict, ancestors: Sequence[Ancestor]) -> Iterator[str]:
  """Yields the card's YAML header.

  `base_model` names the latest Hugging Face model that this one was fine-tuned from.
  It never names a frozen backbone, since Hugging Face would then list the exported
  model as a fine-tune of that backbone. An adapter names the model that it adapts.
  """
  yield from ("---", "library_name: sgcap_jax", "pipeline_tag: image-to-text")
  if is_pretrained(config) and "@" in config.regions.backbone:
    yield f"base_model: {json.dumps(config.regions.backbone.partition('@')[0])}"
    yield "base_model_relation: adapter"
  elif base := next((x.name for x in ancestors if x.commit), None):
    yield f"base_model: {json.dumps(base)}"
  yield "---"


def _adapter_section(config: ConfigDict, files: Sequence[str]) -> Iterator[str]:
  if is_pretrained(config):
    yield f"Its weights are a LoRA adapter of {_code(config.regions.backbone)}."
  if peft_files.FILES[0] in files:
    yield (
      f"`{peft_files.FOLDER}/` has that adapter for PEFT. In `transformers`, give the "
      "processor `do_image_splitting=False`, and after the image this prompt: "
      f"{_code(config.model.prompt)}."
    )
    if config.model.get("own_graph"):
      yield "It was trained with each photograph's graph after that prompt."


def _ancestors_section(ancestors: Sequence[Ancestor]) -> Iterator[str]:
  if ancestors:
    yield "## Earlier runs"
    yield (
      "It was fine-tuned from these runs, the latest first. Its weights and its "
      "vocabulary come from their data too, whose terms may also apply to it."
    )
    yield "\n".join(f"{i}. {_ancestor_line(x)}" for i, x in enumerate(ancestors, 1))


def _ancestor_line(ancestor: Ancestor) -> str:
  if not ancestor.name:
    return "At least one earlier run, whose name was not recorded."
  name = _code(ancestor.name + (f"@{ancestor.commit}" if ancestor.commit else ""))
  if ancestor.source not in _DATA:
    return f"{name}, whose data and own earlier runs were not recorded."
  return f"{name}, which was trained on {_DATA[ancestor.source]}."


def _pretrained(config: ConfigDict, parser: TrainedParser | None) -> dict[str, str]:
  """Returns the names of the pretrained networks that the model runs, by config key."""
  running = RunningParser(parser.settings) if parser else None
  if config.job == "parsing":
    names = running.pretrained() if running else {}
  else:
    sources = Perception(Sources.of(config), running).steps
    names = {key: name for x in sources for key, name in x.pretrained().items()}
  return {key: name for key, name in names.items() if name != "tiny"}


def _usage(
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


def _captioner_scores(
  checkpoint: Checkpoint, scores: Mapping[str, Scores]
) -> Iterator[str]:
  yield f"The weights are those of step {checkpoint.step:,} of `{checkpoint.stage}`."
  if not (first := next(iter(scores.values()), None)):
    yield "The run has stored no scores of the model as it is here."
    return
  if sizes := first.get("splits"):
    yield f"The training split has {sizes['train']:,} images."
  names = [x for x in metrics.SCORES if all(x in row for row in scores.values())]
  rows = [
    [split, f"{row['images']:,}", *(f"{row[x]:.3f}" for x in names)]
    for split, row in scores.items()
  ]
  yield _table(["Split", "Images", *names], rows)
  yield f"They were decoded with {_code(json.dumps(first['decoding']))}."


def _parser_scores(parser: TrainedParser | None) -> Iterator[str]:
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
  """Wraps `text` in backticks, so that Markdown and HTML in it are not rendered."""
  return f"`{' '.join(text.replace('`', ' ').split())}`"
