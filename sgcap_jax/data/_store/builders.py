"""TFDS builders that describe the stores and open them, without TensorFlow."""

# TFDS has no types, so mypy does not know `skip_registration`.
# mypy: disable-error-code="call-arg"

from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils.epath import Path


def data_dir(chosen: str | None) -> Path:
  """The folder of the stores: the one that is chosen, or else TFDS's default."""
  return Path(chosen or tfds.core.constants.get_default_data_dir())


def _array(
  shape: tuple[int | None, ...], dtype: type[np.generic]
) -> tfds.features.Tensor:
  return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")


def _texts() -> tfds.features.Sequence:
  return tfds.features.Sequence(tfds.features.Text())


class _Info(tfds.core.DatasetInfo):
  def read_from_directory(self, *args: Any, **kwargs: Any) -> None:
    """Ignores the stored description, so that a damaged one cannot stop a run."""


class Builder(tfds.core.dataset_builder.FileReaderBuilder, skip_registration=True):
  """Describes a store: one record for each image. Its TFDS config is its key."""

  VERSION = tfds.core.Version("1.0.0")
  SHARD_SIZE = 8192  # A shard is the work that a host takes, or that a kill loses.

  def __init__(self, data_dir: Path, key: str, settings: dict[str, Any]) -> None:
    self.settings = settings
    super().__init__(
      data_dir=data_dir,
      config=tfds.core.BuilderConfig(name=key),
      file_format="array_record",
    )

  def _features(self) -> dict[str, Any]:
    raise NotImplementedError

  def _create_builder_config(self, builder_config: Any, version: Any) -> Any:
    return builder_config  # TFDS would warn about each config that it has not met.

  def _info(self) -> tfds.core.DatasetInfo:
    features = {"image_id": tfds.features.Text(), **self._features()}
    return _Info(
      builder=self,
      description=self.__doc__,
      features=tfds.features.FeaturesDict(features),
      disable_shuffling=True,
    )

  def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("TFDS cannot resume; `Store.write` writes the shards.")


class SgcapCaptions(Builder, skip_registration=True):
  """An image's split and its captions, as written and as tokens."""

  def _features(self) -> dict[str, Any]:
    return {
      "split": tfds.features.Text(),
      "file_name": tfds.features.Text(),
      "captions": _texts(),
      "tokens": _texts(),
      "size": _array((None,), np.float32),
      "coco_id": tfds.features.Text(),
      "imgid": tfds.features.Text(),
      "group": _texts(),  # One or none, so that a record without the field reads too.
    }


class SgcapRegions(Builder, skip_registration=True):
  """Features of an image's regions and of the whole image."""

  SHARD_SIZE = 512

  def _features(self) -> dict[str, Any]:
    width = self.settings["width"]
    return {
      "features": _array((None, width), np.float16),
      "boxes": _array((None, 4), np.float32),
      "whole": _array((width,), np.float16),
    }


class SgcapDetections(SgcapRegions, skip_registration=True):
  """A detector's regions, best first, with the label and score of each."""

  def _features(self) -> dict[str, Any]:
    found = {"labels": _texts(), "scores": _array((None,), np.float32)}
    return super()._features() | found


class SgcapGraphs(Builder, skip_registration=True):
  """An image's whole scene graph, with its labels as text."""

  SHARD_SIZE = 2048

  def _features(self) -> dict[str, Any]:
    return {
      "labels": _texts(),
      "boxes": _array((None, 4), np.float32),
      "object_scores": _array((None,), np.float32),
      "pairs": _array((None, 2), np.int32),
      "predicates": _texts(),
      "relation_scores": _array((None,), np.float32),
    } | ({"attributes": _texts()} if self.settings.get("graphs.attributes") else {})
