"""Loads what captions or parses photographs: a run, an export, or no run at all."""

import os
from collections.abc import Sequence

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.model import Place, TrainedModel
from sgcap_jax._pipeline.photos.captioner import Describer
from sgcap_jax._pipeline.photos.untrained import UntrainedDescriber
from sgcap_jax._pipeline.runs import exports
from sgcap_jax._pipeline.sources.perception import Perception


def load_describer(
  place: Place | None,
  settings: configs.Settings,
  checkpoint: str | None,
  ensemble: Sequence[Place],
) -> Describer:
  """Loads a captioner from the arguments of `inference.load`."""
  if place is None:
    if checkpoint or ensemble:
      raise UserError("A checkpoint or an ensemble needs a workdir.")
    return UntrainedDescriber(settings)
  model = TrainedModel.load_for_photos(place, settings).as_captioner()
  names = [ensemble] if isinstance(ensemble, str | os.PathLike) else ensemble
  others = [exports.model_in(exports.locate(name)) for name in names if name]
  for other in others:
    other.warn_of_edits(other.config())
  return Describer(TrainedModel.load(model.folder, model.config, checkpoint, others))


def load_perception(place: Place | None, settings: configs.Settings) -> Perception:
  """Loads a source of graphs from the arguments of `inference.load_parser`."""
  if place is None:
    return UntrainedDescriber(settings).perception
  return TrainedModel.load_for_photos(place, settings).graph_perception(settings)
