"""The fingerprint and the records of the captions store."""

import functools
from typing import TypedDict

from etils.epath import Path

from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.runs.workdir import RULES
from sgcap_jax.data._captions import caption_files, captions, given_splits, splits
from sgcap_jax.data._captions.formats import triples
from sgcap_jax.data._captions.splits import Images
from sgcap_jax.data._images import copies, photo_files
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.digests import Fingerprint, input_hashes


class _Survey(TypedDict):
  """What later commands must know of the captions without reading them."""

  has_triples: bool
  images: captions.Records  # none if all their splits are given
  open: list[str]
  lists: list[int]  # the positions of the `candidates` that give splits


class Reader:
  """Finds a config's captions, and reads them."""

  def __init__(self, sources: Sources, root: Path | None, data_dir: Path) -> None:
    self._sources, data = sources, sources.data
    self._root, self._data_dir = root, data_dir
    self._split = {x: data[x] for x in ("split_seed", "val_fraction", "test_fraction")}
    named = Path(data.captions) if data.captions else None
    self.files = caption_files.find(
      root, named, "coco" if data.source == "scenes" else data.source
    )

  def fingerprint(self) -> Fingerprint:
    data, photos = self._sources.data, self._photographs
    settings = {f"data.{key}": value for key, value in self._split.items()}
    settings |= {"rules": RULES, "as COCO": self.files.is_coco}
    settings["tokenizer"] = self._sources.tokenizer().version
    settings |= configs.flatten({"data.tokenizer": data.tokenizer.to_dict()})
    found = {"the photographs' folders": photos.folders, "their copies": photos.copies}
    hashes = {name: digests.of_value(value) for name, value in found.items() if value}
    inputs = self._inputs | hashes
    # A file that merely looks like a list, such as a log, may change under a run.
    candidates = self.files.candidates
    lists = [x.path for i, x in enumerate(candidates) if i in self._survey["lists"]]
    for name, digest in input_hashes(lists, self._data_dir).items():
      inputs[name] = inputs.get(name, "") + digest
    return Fingerprint(settings, inputs)

  def records(self, issues: DataIssues) -> captions.Records:
    tokenizer, photos = self._sources.tokenizer(), self._photographs
    return captions.read(
      self.files, issues, tokenizer=tokenizer, photos=photos, **self._split
    )

  def has_triples(self) -> bool:
    return self._survey["has_triples"]

  def graphs(self, paths: list[Path]) -> list[AnnotatedImage]:
    """The graphs of the captions' own triples, if these are their files."""
    if paths != self.files.captions:
      return []
    return _as_graphs(captions.read_files(self.files, self._new_issues()))

  def _new_issues(self) -> DataIssues:
    return DataIssues(self._sources.data.skip_bad)

  @functools.cached_property
  def _inputs(self) -> dict[str, str]:
    inputs = input_hashes(self.files.paths(), self._data_dir)
    own = [x for x in self.files.files if x.path.name not in caption_files.COCO_NAMES]
    if any(file.photo or file.folders for file in own):
      places = [[file.split, file.photo, file.folders] for file in own]
      inputs["the files' places"] = digests.of_value(places)
    return inputs

  @functools.cached_property
  def _survey(self) -> _Survey:
    candidates = [candidate.path for candidate in self.files.candidates]

    def survey() -> _Survey:
      given = captions.with_given_splits(self.files, self._new_issues())
      is_split = given.is_final or {"val", "test"} <= {x.split for x in given.images}
      images = [] if is_split else given.images
      return _Survey(
        has_triples=any(image.triples for image in given.images),
        images={
          x.image_id: {"file_name": x.file_name, "split": x.split} for x in images
        },
        open=[x.image_id for x in images if x.image_id in given.open],
        lists=[i for i, path in enumerate(candidates) if path in given.lists],
      )

    data, files = self._sources.data, self.files
    rules = [RULES, data.skip_bad, files.is_coco, files.is_named]
    hashes = digests.of_files(candidates, self._data_dir)
    others = [[x.name for x in candidates], [x.name for x in files.candidates], hashes]
    key = ["captions", rules, list(self._inputs.items()), others]
    return digests.remembered(self._data_dir, key, survey)

  @functools.cached_property
  def _photographs(self) -> captions.Photographs:
    """The photographs' folders and copies, if a split is left to be chosen."""
    data, root = self._sources.data, self._root
    if not root or data.source == "scenes" or not (images := self._survey["images"]):
      return captions.Photographs()
    fractions = {"val": data.val_fraction, "test": data.test_fraction}
    given = {image["split"] for image in images.values()}
    if not self._survey["open"] and not splits.wanted(given, fractions):
      return captions.Photographs()
    paths, _ = photo_files.search(root, images, self._data_dir)
    folders = given_splits.on_disk(self._survey["open"], paths, root)
    if not splits.wanted(given | set(folders.values()), fractions):
      return captions.Photographs(folders)
    return captions.Photographs(folders, copies.find(paths, self._data_dir))


def _as_graphs(images: Images) -> list[AnnotatedImage]:
  if not any(image.triples for image in images):
    return []
  return [
    AnnotatedImage.of_any_id(
      x.image_id, x.file_name, triples.as_graph(x.triples), x.where
    )
    for x in images
  ]
