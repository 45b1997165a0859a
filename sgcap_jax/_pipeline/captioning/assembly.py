"""Turns prepared data into batches, a model and its tasks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sgcap_jax import _targets
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.captioning.captioner import make_captioning, make_model
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._batches.batching import Batches, StoredExample
from sgcap_jax.data._batches.focuses import Focuses, Stated
from sgcap_jax.data._records import SPLITS
from sgcap_jax.metrics import CiderD
from sgcap_jax.models import Captioner
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning, Task


@dataclasses.dataclass(frozen=True)
class Assembly:
  """Prepared data, with the captioner that reads them.

  Attributes:
    model_settings: that section of the config, as `train` and `decode` are theirs.
  """

  prepared: Prepared
  lexicon: Lexicon
  sources: Sources
  model_settings: ConfigDict
  train: ConfigDict
  decode: ConfigDict

  def batches(self, split: str, most: int | None = None) -> Batches:
    return batches(self.prepared, self.lexicon, self.sources, split, most)

  def training_batches(self) -> Batches:
    """Those that a trainer reads, which alone have focuses from their own captions."""
    train, share = self.batches("train"), self.train.focus
    if not (share and self.captioning.model.can_steer):
      return train
    captions = [text for example in train.examples for text in example.captions]
    stated = Stated.cached(captions, self.prepared.data_dir)
    return train.with_focuses(
      Focuses(stated, len(captions), self.lexicon.words, share, self.sources.seed)
    )

  @functools.cached_property
  def first_image(self) -> Batch:
    return self.batches("train", most=1).load(np.zeros(1, int))

  @functools.cached_property
  def tokenizer(self) -> Tokenizer:
    return self.sources.tokenizer()

  def model(self, extra_words: int = 0, extra_labels: int = 0) -> Captioner:
    given = self.model_settings, self.lexicon, self.train.focus
    return make_model(*given, extra_words, extra_labels)

  @functools.cached_property
  def captioning(self) -> Captioning:
    """The model and how it is run. Validation's tables are built at their first use."""
    return make_captioning(
      self.model_settings,
      self.train,
      self.lexicon,
      self.decode.max_length,
      lambda captions: self.validation_cider(captions),
    )

  def task(self, stage: str) -> Task:
    return _targets.build(
      self.train[stage].task.to_dict(),
      f"train.{stage}.task",
      captioning=self.captioning,
      references=self._references,
    )

  @functools.cached_property
  def _references(self) -> list[list[list[int]]]:
    return encoded(self.prepared.splits["train"], self.lexicon.words)

  @functools.cached_property
  def validation_cider(self) -> Callable[[np.ndarray], float]:
    """CIDEr-D as `score` gives it, but on the device."""
    validation, known = examples(self.prepared, "val"), self.lexicon.words.words
    seen = {word for e in validation for text in e.tokens for word in text.split()}
    every_word = Vocabulary([*known, *sorted(seen.difference(known))])
    cider = CiderD.from_references(encoded(validation, every_word), count_eos=False)
    return lambda captions: float(_mean_score(cider, captions))


@jax.jit
def _mean_score(cider: CiderD, captions: jax.Array) -> jax.Array:
  def score(row: tuple[jax.Array, jax.Array]) -> jax.Array:
    caption, image = row
    return cider(caption[None, None], image[None])

  rows = (captions, jnp.arange(len(captions)))
  return jax.lax.map(score, rows, batch_size=256).mean()


def batches(
  prepared: Prepared,
  lexicon: Lexicon,
  sources: Sources,
  split: str,
  most: int | None = None,
) -> Batches:
  return Batches(
    examples(prepared, split)[:most],
    prepared.stores.get("regions"),
    words=Vocabulary(lexicon.words.words, sources.tokenizer()),
    labels=lexicon.labels,
    max_length=sources.data.max_length,
    max_objects=sources.graphs.max_objects,
    max_relations=sources.graphs.max_relations,
  )


def examples(prepared: Prepared, split: str) -> list[StoredExample]:
  check_choice("The split", split, SPLITS)
  check_has_images(split, len(prepared.splits[split]))
  return prepared.splits[split]


def check_has_images(split: str, count: int) -> None:
  if not count:
    raise UserError(
      f"The {split} split has no images. Add images, or check the split files, or "
      "without those, data.val_fraction and data.test_fraction."
    )


def encoded(
  examples: Sequence[StoredExample], words: Vocabulary
) -> list[list[list[int]]]:
  return [[words.encode(text.split()) for text in e.tokens] for e in examples]
