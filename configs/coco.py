"""The combined captioner on COCO, as `configs/coco.py:SIZE[,MODEL]`.

SIZE is `full` or, for a laptop, `small`. MODEL puts one of the papers' captioners in
its place, with the same features, graphs, width and training.
"""

from ml_collections import ConfigDict

from sgcap_jax import UserError, defaults

_LI = ("nic", "obj", "rel", "obj+rel-c", "obj+rel-a")
_WANG = ("i", "g", "i+g")


def get_config(preset: str = "full") -> ConfigDict:
  size, _, model = (part.strip() for part in preset.lower().partition(","))
  if size not in ("full", "small"):
    raise UserError(f"The sizes are full and small, not {size!r}.")
  config = defaults.captioning()
  if size == "small":
    config.model.update(hidden=256, attention=128, dropout=0.2)
    config.model.encoder.hidden = 256
    config.regions.source = "grid"
    config.detector.image_size = 320
    config.graphs.update(max_objects=12, max_relations=16)
    config.train.batch_size = 16
    config.train.cross_entropy.update(epochs=6, learning_rate=3e-3)
    config.train.self_critical.update(epochs=6, learning_rate=6e-4)
    # A short stage pays only if its samples are near the model's best captions.
    config.train.self_critical.task.update(temperature=0.5, dropout=False)
    config.evaluate.batch_size = 64
  if model not in ("", "combined"):
    _use_a_papers_model(config, model)
  return config


def _use_a_papers_model(config: ConfigDict, variant: str) -> None:
  if variant in _LI:
    name, encoder = "HierarchicalCaptioner", config.model.triple_encoder
  elif variant in _WANG:
    name, encoder = "CascadeCaptioner", config.model.encoder
  else:
    known = ", ".join(("combined", *_LI, *_WANG))
    raise UserError(f"There is no model {variant!r}. Choose one of: {known}.")
  config.model = dict(
    target=f"sgcap_jax.models:{name}",
    variant=variant,
    hidden=config.model.hidden,
    dropout=config.model.dropout,
  )
  if variant in ("nic", "obj", "i"):
    config.graphs.source = "none"
  else:
    config.model.encoder = encoder
  if variant in ("rel", "g"):
    config.regions.source = "none"
