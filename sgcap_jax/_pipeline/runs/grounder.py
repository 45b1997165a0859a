"""What a run learned from its captions to make scene graphs with, and its file."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping

import numpy as np
import safetensors.numpy
from etils.epath import Path
from flax import traverse_util

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax.data._records import Record
from sgcap_jax.tasks._grounding import Tables
from sgcap_jax.vision import _weights

FOLDS = 3
_TEXT = "text"  # The array of this name holds the fields that are not arrays, as JSON.


@dataclasses.dataclass(frozen=True, eq=False)
class Grounder:
  """The vocabulary and the networks that turn a detector's boxes into a scene graph.

  It holds weights and word lists, but no image's own features or tuples.

  Attributes:
    settings: those of the detector and the backbone, whose outputs it learned on.
    nouns: the detector's queries, commonest first, as are the next two lists.
    synonyms: for a noun of the captions, the other labels that its box has had.
    tables: the nouns' and the attributes' embeddings and frequencies.
    params: those of `mentions`, `attributes` and `relations`, each for all the folds.
  """

  settings: Record
  nouns: list[str]
  attributes: list[str]
  predicates: list[str]
  synonyms: Mapping[str, list[str]]
  tables: Tables
  params: dict[str, Params]

  def to_bytes(self) -> bytes:
    fields = {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}
    arrays = {"tables": fields.pop("tables")._asdict(), "params": fields.pop("params")}
    text = np.frombuffer(json.dumps(fields, sort_keys=True).encode(), np.uint8)
    return _weights.to_bytes(arrays | {_TEXT: text})

  @classmethod
  def read(cls, file: Path) -> "Grounder":
    with storage.parsing(file, safetensors.SafetensorError):
      arrays = traverse_util.unflatten_dict(
        safetensors.numpy.load(file.read_bytes()), "/"
      )
      fields = json.loads(arrays[_TEXT].tobytes())
      return cls(**fields, tables=Tables(**arrays["tables"]), params=arrays["params"])

  @classmethod
  def cache(cls, file: Path, train: Callable[[], "Grounder"]) -> None:
    """Trains a grounder and saves it in `file`, unless a readable one is there."""
    try:
      cls.read(file)
    except (FileNotFoundError, UserError):
      storage.write_bytes(file, train().to_bytes())

  @functools.cached_property
  def checksum(self) -> str:
    return hashlib.sha256(self.to_bytes()).hexdigest()[:24]


def fold_shares(fold: int | None) -> np.ndarray:
  """Weighs the folds' networks for a training image of `fold`, or for a new image."""
  shares = np.full(FOLDS, 1 / FOLDS) if fold is None else np.eye(FOLDS)[fold]
  return shares.astype(np.float32)
