"""The combined captioner on COCO. `configs/coco.py:small` is sized for a laptop."""

from ml_collections import ConfigDict

from sgcap_jax import UserError, defaults


def get_config(size: str = "full") -> ConfigDict:
  if size not in ("full", "small"):
    raise UserError(f"The sizes are full and small, not {size!r}.")
  config = defaults.captioning()
  if size == "small":
    config.model.hidden = config.model.encoder.hidden = 512
    config.model.attention = 256
    config.detector.image_size = 320
    config.graphs.update(max_objects=12, max_relations=16)
    config.train.batch_size = 16
    config.train.cross_entropy.update(epochs=8, learning_rate=1e-3)
    config.train.self_critical.update(epochs=2, learning_rate=2e-4)
    # A short stage pays only if its samples are near the model's best captions.
    config.train.self_critical.task.update(temperature=0.5, dropout=False)
    config.evaluate.batch_size = 64
  return config
