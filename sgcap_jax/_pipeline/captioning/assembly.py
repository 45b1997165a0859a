"""Turns prepared data into batches, a model and its tasks."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.config.sections import CaptionerSettings, Sources
from sgcap_jax._pipeline.prepare.prepare import Prepared
from sgcap_jax._pipeline.runs.lexicon import Lexicon, encoded
from sgcap_jax._pipeline.runs.networks import make_captioning
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._batches.batching import Batches
from sgcap_jax.data._batches.focuses import Focuses, Stated
from sgcap_jax.data._records import SPLITS
from sgcap_jax.metrics import CiderD
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning, Task


@dataclasses.dataclass(frozen=True)
class Assembly:
  """Prepared data, with the captioner that reads them."""

  prepared: Prepared
  lexicon: Lexicon
  settings: CaptionerSettings

  @property
  def sources(self) -> Sources:
    return self.settings.sources

  def batches(self, split: str, most: int | None = None) -> Batches:
    check_choice("The split", split, SPLITS)
    check_has_images(split, len(self.prepared.splits[split]))
    return Batches(
      self.prepared.splits[split][:most],
      self.prepared.stores.get("regions"),
      words=Vocabulary(self.lexicon.words.words, self.tokenizer),
      labels=self.lexicon.labels,
      max_length=self.sources.data.max_length,
      max_objects=self.sources.graphs.max_objects,
      max_relations=self.sources.graphs.max_relations,
    )

  def training_batches(self) -> Batches:
    """Returns the training split, with focuses drawn from its captions if needed."""
    train, share = self.batches("train"), self.settings.train.focus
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

  @functools.cached_property
  def captioning(self) -> Captioning:
    """The model and how it is run. Validation's tables are built at their first use."""
    return make_captioning(
      self.settings, self.lexicon, lambda captions: self.validation_cider(captions)
    )

  def task(self, stage: str) -> Task:
    return stages.make_task(
      self.settings.train, stage, self.captioning, self._references
    )

  @functools.cached_property
  def _references(self) -> list[list[list[int]]]:
    return encoded(self.prepared.splits["train"], self.lexicon.words)

  @functools.cached_property
  def validation_cider(self) -> Callable[[np.ndarray], float]:
    """A function that scores the validation split's captions by CIDEr-D."""
    validation, known = self.batches("val").examples, self.lexicon.words.words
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


def check_has_images(split: str, count: int) -> None:
  if not count:
    raise UserError(
      f"The {split} split has no images. Add images, or check the split files, or "
      "without those, data.val_fraction and data.test_fraction."
    )
