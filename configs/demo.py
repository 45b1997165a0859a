"""The whole job on drawn scenes, with no data, network or Java.

It goes from pixels through proposals and a parser to captions. `configs/demo.py:graph`
gives the captioner the true graphs and no pixels instead.
"""

from ml_collections import ConfigDict

from sgcap_jax import UserError, defaults


def get_config(inputs: str = "all") -> ConfigDict:
  if inputs not in ("all", "graph"):
    raise UserError(f"configs/demo.py has the inputs all and graph, not {inputs!r}.")
  config = defaults.captioning(defaults.parsing("scenes"))
  config.data.update(source="scenes", scenes=3000, max_length=12)
  config.regions.update(source="rpn", count=6, backbone="tiny", image_size=96)
  config.graphs.update(max_objects=4, max_relations=4)
  config.parser.model.rounds = 1
  config.parser.regions.cache = True
  config.parser.inference.max_objects = 6  # A scene has at most four.
  config.parser.train.proposals.epochs = 2
  config.parser.train.relations.epochs = 3
  config.vectors.width = 32
  config.model.update(hidden=64, attention=32, dropout=0.0, normalize=False)
  config.model.encoder.update(hidden=64, layers=1)
  # The mean of a triple cannot tell its subject from its object.
  config.model.triple_encoder.pooling = "lstm"
  # The captions are all of a length, so there is little padding to skip.
  config.train.update(batch_size=16, skip_padding=False)
  config.train.cross_entropy.update(epochs=8, learning_rate=4e-3)
  config.train.cross_entropy.task.label_smoothing = 0.0
  config.train.optimizer.b2 = 0.95
  config.train.self_critical.update(epochs=0.5, learning_rate=1e-4)
  config.train.self_critical.task.temperature = 0.5
  config.decode.update(beam_size=3, max_length=14)
  config.evaluate.update(metrics="Bleu,ROUGE_L,CIDEr", show=4)
  if inputs == "graph":
    config.regions.source = "none"
    config.graphs.update(source="files", max_relations=2)
  return config
