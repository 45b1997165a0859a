"""The default config of the pretrained captioner."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from sgcap_jax.defaults._jobs import captioning


def pretrained() -> ConfigDict:
  """Returns a new config that adapts SmolVLM-256M by LoRA, on COCO.

  Its prompt, lengths, epochs and learning rate are chosen to suit the data.

  Example:
    config = defaults.pretrained()
    config.regions.backbone = "HuggingFaceTB/SmolVLM-500M-Instruct"
    config.data.max_train_images = 200
  """
  config = captioning()
  config.data.update(min_count=1, max_length=None, max_val_images=300)
  config.regions.update(
    source="grid",
    backbone="HuggingFaceTB/SmolVLM-256M-Instruct",
    image_size=512,
    dtype="auto",
  )
  config.detector.update(image_size=None, threshold=None, quick=True)
  config.graphs.update(source="auto", attributes=True, max_objects=12, max_relations=16)
  config.model = dict(
    target="sgcap_jax.models:PretrainedCaptioner",
    prompt="",
    rank=8,
    alpha=16.0,
    own_graph=placeholder(bool),
    first_words="",
    one_sentence=placeholder(bool),
  )
  config.train.update(batch_size=4, focus=None, graph_only=None)
  config.train.cross_entropy.update(
    epochs=None, validate_every=None, learning_rate=None, warmup_epochs=0.1
  )
  config.train.cross_entropy.task.label_smoothing = 0.0
  config.train.self_critical.update(epochs=None, learning_rate=1e-4)
  config.train.self_critical.task.update(temperature=0.5, dropout=False)
  config.decode.update(max_length=None, beam_size=None)
  config.evaluate.batch_size = 16
  return config
