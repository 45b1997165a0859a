"""Keeps an existing run on the data that it was trained on, across releases.

Releases differ in how they parse and split caption files. So if the files are
unchanged, an older run reads its cached data instead. If that cache is gone, the files
are parsed again, and the result must agree with what the workdir has saved.
"""

import collections
import contextlib
import dataclasses
import logging
import re
import shlex
import textwrap
from collections.abc import Iterator

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import DTYPE_KEY, Sources
from sgcap_jax._pipeline.forecast import TrainingForecast
from sgcap_jax._pipeline.prepare import leaks
from sgcap_jax._pipeline.prepare import prepare as preparation
from sgcap_jax._pipeline.prepare.importing import BUILDERS, Importer, Kept
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs import lexicon, outputs
from sgcap_jax._pipeline.runs.workdir import Workdir, frequencies_hash
from sgcap_jax._pipeline.sources.perception import HASHED_KEYS
from sgcap_jax._runtime import hosts
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._io import listing
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint, input_hashes
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
_PLACES = ("data.root", "data.captions", "regions.files", "graphs.files")
# These config keys do not affect cached data: they are paths, or apply after loading.
_NOT_STORED = (
  *_PLACES,
  *("data.dir", "data.download", "data.genome", "data.min_count", "data.max_length"),
  *("data.count_val_words", "graphs.min_count", "graphs.corrupt."),
)
_CAPTION_KEYS = (
  *("data.source", "data.scenes", "data.skip_bad", "data.tokenizer."),
  *("data.file_column", "data.caption_column"),
  *("data.split_seed", "data.val_fraction", "data.test_fraction"),
)
# Fingerprint inputs with these names are hashes of derived values, not of files.
_DERIVED = re.compile(
  r"the (files'|photographs'|images).*|their copies|features|data\..*"
)
_DIGEST_LENGTH = 24


class Binding:
  """Prepares the data of `sources`, reusing the cached data of `run` if it exists.

  Attributes:
    files: the importer, which reads the user's files or the run's cached data.
    has_own_files: True if the captions need no check for changes, because the run's
      caption files are known to be unchanged or deleted. If False, the caller must
      compare the captions' hashes with those that the run saved.
  """

  def __init__(self, sources: Sources, run: Workdir | None) -> None:
    self._sources, self._run = sources, run
    self.files = Importer(sources)
    self.has_own_files = False
    if not (run and run.is_started()):
      return
    stored = run.sources()
    changed_keys = _changed_keys(stored, sources)
    is_gone = hosts.on_leader(lambda: _files_are_gone(stored, sources))
    if run.has_todays_rules() and not is_gone:
      return
    if any(key.startswith(_CAPTION_KEYS) for key in changed_keys):
      return
    fingerprints = run.fingerprints()
    names = ["captions"] if changed_keys else [*BUILDERS.keys() & fingerprints.keys()]
    photos: dict[str, Path] = {}
    if not is_gone:
      search = _Search(self.files, sources)
      names = [x for x in sorted(names) if search.has_inputs(fingerprints[x])]
      if "captions" not in names:
        return
      photos = search.photos
    self.has_own_files = True
    stores = {x: _store(x, fingerprints[x], self.files.data_dir) for x in sorted(names)}
    stores = {name: store for name, store in stores.items() if store.is_complete()}
    if "captions" in stores:
      _log.info("The run reads the data that it stored in %s.", self.files.data_dir)
      is_whole = stores.keys() == BUILDERS.keys() & fingerprints.keys()
      self.files.kept = Kept(stores, photos, is_whole and not changed_keys)

  def prepare(self, plan: TrainingForecast | None = None) -> tuple[Prepared, list[str]]:
    """Returns the data, and a list of how they differ from the run's original data."""
    run = self._run
    prepared = preparation.prepare(self._sources, run, self.files, plan)
    if not (run and run.is_started()):
      return prepared, []
    if self.has_own_files and not self.files.kept:
      if differences := list(_differences(prepared, run)):
        why = f"its stored captions are not in {prepared.data_dir}, and today's rules"
        return prepared, [f"{why} give other {' and '.join(differences)}"]
      prepared.fingerprints["captions"] = run.fingerprints()["captions"]
    return prepared, run.description().data_changes(prepared.fingerprints)


def _store(name: str, fingerprint: Fingerprint, data_dir: Path) -> Store:
  """Opens a run's store of captions, regions or graphs."""
  is_detected = name == "regions" and fingerprint.settings["regions.source"] == "detr"
  return Store(BUILDERS["detections" if is_detected else name], data_dir, fingerprint)


def _changed_keys(stored: Sources, sources: Sources) -> list[str]:
  """Lists the config keys that differ and that affect the cached data."""

  def sections(x: Sources) -> ConfigDict:
    names = ("data", "regions", "detector", "graphs", "parser")
    return ConfigDict({name: dataclasses.asdict(x)[name] for name in names})

  differences = configs.differences(sections(stored), sections(sources))
  return [key for key in differences if not key.startswith(_NOT_STORED)]


def _files_are_gone(stored: Sources, sources: Sources) -> bool:
  """Tells whether the data paths are the same as in `stored`, but none exists now."""
  places = [sources[key] for key in _PLACES]
  if places != [stored[key] for key in _PLACES] or sources.data.download:
    return False
  return any(places) and not any(Path(x).exists() for x in places if x)


class _Search:
  """Searches the disk for the files that data were cached from, by name and hash.

  Attributes:
    photos: the photographs that have been found so far, by image id.
  """

  def __init__(self, files: Importer, sources: Sources) -> None:
    self._files = files
    self.photos: dict[str, Path] = {}
    self._by_name: dict[str, list[Path]] = collections.defaultdict(list)
    places = set(map(Path, filter(None, [files.root, *(sources[x] for x in _PLACES)])))
    paths = sorted({path for top in places for path in listing.files_under(top)})
    for path in [*paths, *(tfds_coco.photos(files.root) if files.root else ())]:
      self._by_name[path.name].append(path)

  def has_inputs(self, fingerprint: Fingerprint) -> bool:
    """Tells whether every input file in `fingerprint` is still on disk, unchanged."""
    inputs = dict(fingerprint.inputs)
    joint_hash = inputs.pop("the files", None)
    if joint_hash and joint_hash not in self._joint_hashes():
      return False
    wanted = [
      (*leaks.photo_of_input(name), digest)
      for name, digest in inputs.items()
      if name in self._by_name or not _DERIVED.fullmatch(name)
    ]
    candidates = [path for name, _, _ in wanted for path in self._by_name.get(name, ())]
    hashes = digests.of_many(candidates, self._files.data_dir)
    by_hash = dict(zip(hashes, candidates, strict=True))
    for _, image_id, digest in wanted:
      # If several files share a name, `digest` is their hashes joined together.
      # Anything after a space in it is not part of a hash.
      parts = textwrap.wrap(digest.partition(" ")[0], _DIGEST_LENGTH)
      if not all(part in by_hash for part in parts):
        return False
      if image_id:
        self.photos[image_id] = by_hash[parts[0]]
    return True

  def _joint_hashes(self) -> Iterator[str | None]:
    """Yields one combined hash each for the caption, region and graph files."""
    files = self._files
    for find in (lambda: files.caption_files, files.find_regions, files.find_graphs):
      with contextlib.suppress(UserError):
        if listed := find():
          yield input_hashes(listed.paths(), files.data_dir).get("the files")


def _differences(prepared: Prepared, run: Workdir) -> Iterator[str]:
  """Yields the names of the parts of `prepared` that differ from `run`'s data."""
  sources, words, trained_on = prepared.sources, run.lexicon().words, run.trained_on()
  if trained_on and trained_on.own != leaks.training_images(prepared):
    yield "training images"
  elif run.has_frequencies():
    ngrams = lexicon.frequencies(prepared.splits["train"], words)
    if frequencies_hash(ngrams) != frequencies_hash(run.frequencies()):
      yield "training captions"
  elif not sources.parent and (  # A fine-tuned run also has inherited words.
    words.words != lexicon.count_words(prepared.splits, sources.data).words
  ):
    yield "training captions"
  held_out = leaks.without(prepared, leaks.ancestors_images(sources, run)).splits
  for split in ("val", "test"):
    file = run.results(split) / outputs.CAPTIONS
    ids = {example.image_id for example in held_out[split]}
    if file.exists() and ids != set(coco.read_results(file)):
      yield f"{split} images"


def check_features(sources: Sources, run: Workdir, graphs_too: bool = False) -> None:
  """Raises if `sources` would give different region features than `run` trained on.

  It extracts no features. The graph settings are compared too if `graphs_too` is set.
  """
  stored, fingerprints = run.sources(), run.fingerprints()
  was: dict[str, object] = {"regions.source": stored.regions.source}
  if sources.regions.source == stored.regions.source:
    for kind in ("regions", "graphs") if graphs_too else ("regions",):
      settings = fingerprints[kind].settings if kind in fingerprints else {}
      was |= {key: value for key, value in settings.items() if "." in key}
    was.pop(DTYPE_KEY, None)
    was.pop("graphs.label_map", None)  # It is saved in a form that cannot be compared.
    if stored.regions.source in ("detr", "rpn", "parser"):
      was["regions.count"] = stored.regions.count
  if sources.uses_graphs != stored.uses_graphs:
    was["graphs.source"] = stored.graphs.source
  data_dir = builders.data_dir(sources.data.dir)
  changed = [
    key
    for key, value in was.items()
    if value
    != (HASHED_KEYS[key](sources, data_dir) if key in HASHED_KEYS else sources[key])
  ]
  has_own_code = any(x.regions.has_own_backbone for x in (sources, stored))
  if "graphs.maker" in changed or ("regions.backbone" in changed and has_own_code):
    what = "source of graphs" if "graphs.maker" in changed else "backbone"
    spec = stored.graphs.maker if "graphs.maker" in changed else stored.regions.network
    raise UserError(
      f"The weights in {run.path} were trained on another {what}, {spec}, or its code "
      "or weights have changed since. Restore the original, or train in a new "
      "--workdir."
    )
  if rewritten := [key for key in changed if sources[key] == stored[key]]:
    raise UserError(
      f"The weights in {sources[rewritten[0]]} have changed since {run.path} was "
      f"trained on them. Name the earlier ones with --config.{rewritten[0]}=FILE."
    )
  flags = shlex.join(f"--config.{key}={stored[key]}" for key in changed)
  run.require_inputs(
    {key: stored[key] for key in changed},
    {key: sources[key] for key in changed},
    f"To use them, give {flags}",
  )
