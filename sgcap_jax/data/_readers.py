"""Python functions that read users' captions and graphs, with no config or cache."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Iterator, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, check_choice, some
from sgcap_jax._runtime import storage
from sgcap_jax._text.tokenizers import UnicodeTokenizer
from sgcap_jax.data._captions import caption_files, captions, splits
from sgcap_jax.data._captions.formats import columns, triples
from sgcap_jax.data._graphs import graph_files, graphs
from sgcap_jax.data._images import joining, photo_files, sizes
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Example, Graph, Record

PathLike = str | os.PathLike[str]
# Error messages suggest command-line flags. Python callers get these words instead.
_REMEDIES = {
  "--config.data.skip_bad=True": "skip_bad=True",
  "--config.data.captions=FILE": "its path",
  "--config.data.file_column": "file_column",
  "--config.data.caption_column": "caption_column",
  "--config.graphs.files=FILE": "its path",
  "--config.graphs.join_by": "join_by",
  "Point graphs.files at": "Name",
  ", or name graphs.files": "",
  ", or choose another graphs.source": "",
  "Set --config.data.root to": "Name",
  "or COCO's annotations/ under data.root": "where read_captions finds it",
}


def read_captions(
  path: PathLike,
  *,
  root: PathLike | None = None,
  file_column: str | None = None,
  caption_column: str | None = None,
  skip_bad: bool = False,
) -> list[Example]:
  """Reads a file of captions, or a data set's folder, in any format of docs/data.md.

  Args:
    path: one file, or a folder in which the files of all splits are looked for.
    root: the folder with the photographs and any split lists. By default it is `path`
      or the file's folder. For a file in `annotations/`, it is that folder's parent.
    file_column: names the column of photographs, if it is not recognised.
    caption_column: likewise, the column of captions.
    skip_bad: leaves out and logs bad records, which otherwise raise a `UserError`.

  Returns:
    An `Example` for each image, in order of id, without features. Its `path` is None if
    its photograph was not found. Its `split` comes from the files or folder names, and
    defaults to "train". It has a `graph` if the caption file includes triples.

  Example:
    examples = data.read_captions("photos")
    print(examples[0].path, examples[0].captions)
    train = [example for example in examples if example.split == "train"]
  """
  place, issues = _existing(path), DataIssues(skip_bad)
  folder = place if place.is_dir() else place.parent
  if root is not None:
    if not (folder := _existing(root)).is_dir():
      raise UserError(f"root is {folder}, which is not a folder.")
  elif place != folder and folder.name == "annotations":
    folder = folder.parent
  naming = columns.CAPTIONS.choosing(file_column, caption_column)
  with _python_remedies():
    if place.is_dir():
      files = caption_files.find(place, None, "custom", naming)
    else:
      files = caption_files.find(folder, place, "custom", naming)
      files = dataclasses.replace(files, files=files.files[:1])  # Read this file alone.
    assigned = captions.with_given_splits(files, issues)
    images = captions.tokenize(assigned.images, UnicodeTokenizer(), issues)
    records = captions.as_records(images, files, issues)
    paths, _ = photo_files.search(folder, records)
  issues.log()
  by_folder = splits.on_disk(sorted(assigned.open), paths, folder)
  has_triples = any(image.triples for image in images)
  examples = {}
  for image in images:
    split, photo = image.split, paths.get(image.image_id)
    if image.image_id in assigned.open:
      split = by_folder.get(image.image_id) or image.file_split or split
    examples[image.image_id] = Example(
      image.captions,
      graph=triples.as_graph(image.triples) if has_triples else None,
      image_id=image.image_id,
      file_name=image.file_name,
      path=photo if photo is None or storage.is_remote(photo) else pathlib.Path(photo),
      split=split,
      size=image.size,
    )
  return [examples[image_id] for image_id in records]


def read_graphs(
  path: PathLike,
  examples: Sequence[Example] | None = None,
  *,
  join_by: str = "auto",
  skip_bad: bool = False,
) -> dict[str, Graph]:
  """Reads a file or folder of scene graphs, in any format of docs/features.md.

  Duplicate relations and self-relations are dropped.

  Args:
    path: the file, or a folder that holds one set of graphs.
    examples: the result of `read_captions`. If given, only these images' graphs are
      returned. They are matched even if the graph file names the images differently.
    join_by: the key to match images by: "auto", "id", "file_name" or "coco_id".
    skip_bad: leaves out and logs bad records, which otherwise raise a `UserError`.

  Returns:
    The graphs by image id. The ids come from `examples` if given, else from the file.

  Example:
    graphs = data.read_graphs("graphs.jsonl")
    for image_id, graph in graphs.items():
      print(image_id, graph.triples())
  """
  check_choice("join_by", join_by, ("auto", "id", "file_name", "coco_id"))
  issues = DataIssues(skip_bad)
  with _python_remedies():
    files = graph_files.find(_existing(path), with_attributes=True)
    if examples is not None:
      images = _match_to_examples(files, examples, join_by, issues)
    elif files.format == graph_files.BENCHMARK:
      raise UserError(
        f"{path} has boxes in pixels, and no sizes of images. Pass the examples that "
        "read_captions gives, whose photographs have them."
      )
    else:
      read = graph_files.read(files, issues).images
      images = {image.image_id: image for image in read if image.graph}
    if not images:
      which = "usable" if examples is None else "of one of the examples' images"
      why = f"No graph in {some(files.graphs, 2)} is {which}."
      raise DataIssues(skipped=issues.skipped).error(why)
  for image in images.values():
    image.graph = graphs.without_repeats(image.graph, image.where, issues)
  issues.log()
  return {image_id: image.graph for image_id, image in images.items()}


def _match_to_examples(
  files: graph_files.GraphFiles,
  examples: Sequence[Example],
  join_by: str,
  issues: DataIssues,
) -> dict[str, AnnotatedImage]:
  """Returns each example's graph by image id, preferring the most relations."""
  if not all(isinstance(x, Example) and x.image_id is not None for x in examples):
    raise UserError("examples should be a list of data.Example, each with an image_id.")
  by_id = {str(example.image_id): example for example in examples}
  join = joining.Join({i: _join_keys(i, example) for i, example in by_id.items()})

  def size_of(name: str, where: str) -> Sequence[float] | None:
    keys = {"coco_id": names.coco_id(name), "file_name": name}
    if not (image_id := next(iter(join.lookup(keys).values()), None)):
      return None
    example = by_id[image_id]
    photos = {image_id: Path(example.path)} if example.path else {}
    return example.size or sizes.look_up(sizes.measured(photos), image_id, where)

  read = graph_files.read(files, issues, size_of).images
  matches = join.match(((joining.keys_of(x), x) for x in read), "graphs", join_by)
  best = {i: joining.richest(i, matches[i], issues) for i in by_id if i in matches}
  return {image_id: image for image_id, image in best.items() if image}


def _join_keys(image_id: str, example: Example) -> Record:
  file_name = example.file_name or image_id
  return {"file_name": file_name, "coco_id": names.coco_id(file_name), "imgid": None}


def _existing(path: PathLike) -> Path:
  if not (absolute := storage.absolute(os.fspath(path))).exists():
    raise UserError(f"{absolute} does not exist.")
  return absolute


@contextlib.contextmanager
def _python_remedies() -> Iterator[None]:
  """Rewrites `UserError` messages to suggest Python arguments instead of CLI flags."""
  try:
    yield
  except UserError as error:
    message = str(error)
    for flag, argument in _REMEDIES.items():
      message = message.replace(flag, argument)
    error.args = (message,)
    raise
