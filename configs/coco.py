"""The combined captioner on COCO, as `configs/coco.py:SIZE[,MODEL]`.

SIZE is `full` or, for a laptop, `small`. MODEL is `pretrained`, `transformer`, or one
of the papers' captioners, which gets the same features, graphs, width and training.
"""

from ml_collections import ConfigDict

from sgcap_jax import UserError, defaults

_LI = ("nic", "obj", "rel", "obj+rel-c", "obj+rel-a")
_WANG = ("i", "g", "i+g")


def get_config(preset: str = "full") -> ConfigDict:
  size, _, model = (part.strip() for part in preset.lower().partition(","))
  if size not in ("full", "small"):
    raise UserError(f"The sizes are full and small, not {size!r}.")
  if model == "pretrained":
    return _pretrained(size)
  config = defaults.captioning()
  config.regions.update(source="grid", backbone="google/siglip2-base-patch16-224")
  config.graphs.update(source="auto", attributes=True)
  # These are chosen to suit the captions' language and the source of the graphs.
  config.train.focus = config.train.graph_only = None
  config.detector.image_size = config.detector.threshold = None
  config.regions.dtype = None  # It is chosen to suit the hardware.
  config.model.update(whole=True, token_dropout=0.0, dropout=0.3, copies=False)
  config.model.encoder.scored = True
  # The rate is `small`'s over the ratio of the widths. docs/models.md says why.
  config.train.cross_entropy.update(learning_rate=7.5e-4, warmup_steps=100)
  # The self-critical stage pays only if its samples are near the best captions.
  config.train.self_critical.task.update(temperature=0.5, dropout=False)
  if size == "small":
    config.model.update(hidden=256, attention=128, dropout=0.2, copies=True)
    config.model.encoder.hidden = 256
    config.detector.quick = True
    config.graphs.update(max_objects=12, max_relations=16)
    config.train.batch_size = 16
    config.train.cross_entropy.update(epochs=6, learning_rate=3e-3, warmup_steps=0)
    config.train.self_critical.update(epochs=6, learning_rate=6e-4)
    config.evaluate.batch_size = 64
    config.decode.guidance = 0.0  # These models follow a focus well without it.
  if model == "transformer":
    _use_the_transformer(config, size)
  elif model not in ("", "combined"):
    _use_a_papers_model(config, model)
  return config


def _pretrained(size: str) -> ConfigDict:
  config = defaults.pretrained()
  if size == "full":
    config.data.max_val_images = None
    config.detector.quick = False
    config.train.batch_size, config.evaluate.batch_size = 16, 32
  return config


def _use_the_transformer(config: ConfigDict, size: str) -> None:
  hidden = 256 if size == "small" else 512
  config.model = dict(
    target="sgcap_jax.models:TransformerCaptioner",
    hidden=hidden,
    layers=2,
    heads=hidden // 64,
    mlp_ratio=4,
    dropout=0.2,
    token_dropout=0.2,
    copies=config.model.copies,
    region_layers=0,
    encoder=config.model.encoder.to_dict() | dict(hidden=hidden),
  )
  config.train.optimizer.update(b2=0.98, weight_decay=0.1)
  config.train.cross_entropy.update(
    learning_rate=1.5e-3 * 256 / hidden, warmup_epochs=0.5
  )
  config.train.self_critical.learning_rate = 2e-4 * 256 / hidden
  if size == "small":
    config.train.cross_entropy.epochs = 8


def _use_a_papers_model(config: ConfigDict, variant: str) -> None:
  if variant in _LI:
    name, encoder = "HierarchicalCaptioner", config.model.triple_encoder
  elif variant in _WANG:
    name, encoder = "CascadeCaptioner", config.model.encoder
  else:
    known = ", ".join(("combined", "transformer", *_LI, *_WANG, "pretrained"))
    raise UserError(f"There is no model {variant!r}. Choose one of: {known}.")
  config.model = dict(
    target=f"sgcap_jax.models:{name}",
    variant=variant,
    hidden=config.model.hidden,
    dropout=config.model.dropout,
  )
  config.train.focus = config.train.graph_only = 0.0
  if variant in ("nic", "obj", "i"):
    config.graphs.source = "none"
  else:
    config.model.encoder = encoder
  if variant in ("rel", "g"):
    config.regions.source = "none"
