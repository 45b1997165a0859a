"""A small captioner for your own photographs, which needs only `data.root`.

The folder holds them and a table such as captions.csv, with the columns file_name and
caption. `docs/data.md` has the rest.
"""

from ml_collections import ConfigDict

from sgcap_jax import defaults


def get_config() -> ConfigDict:
  config = defaults.captioning()
  # What is None, or auto, is chosen to suit the data and the hardware.
  config.data.update(source="custom", min_count=None, max_length=None)
  config.decode.max_length = config.train.focus = config.train.graph_only = None
  config.graphs.update(source="auto", min_count=1, max_objects=12, max_relations=16)
  config.graphs.attributes = True
  config.regions.update(source="grid", backbone="google/siglip2-base-patch16-224")
  config.regions.dtype = None
  config.detector.update(image_size=None, threshold=None, quick=True)
  config.vectors.width = 100
  config.model.update(hidden=128, attention=64, dropout=0.2, token_dropout=0.0)
  config.model.update(whole=True, copies=True)
  config.model.encoder.update(hidden=128, layers=1, scored=True)
  config.train.optimizer.b2 = 0.95
  config.train.batch_size = 8
  config.train.cross_entropy.update(
    epochs=None, validate_every=None, learning_rate=None
  )
  config.train.self_critical.update(epochs=None, learning_rate=1e-4)
  config.train.self_critical.task.update(temperature=0.5, dropout=False)
  config.evaluate.update(batch_size=32, show=3)
  return config
