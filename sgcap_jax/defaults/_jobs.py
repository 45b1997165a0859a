"""The default configs of the two jobs: captioning, and parsing with its presets."""

import copy
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from sgcap_jax._errors import UserError, check_choice

# `config.parser.data` lacks these keys, since the captioner's own values are used.
_FROM_CAPTIONER = (
  *("source", "root", "photos", "dir", "scenes", "skip_bad"),
  *("deep_pixels", "reduce_jpegs"),
)
_PRESETS = ("labels", "full", "small", "detector", "scenes")
_MODELS = ("fusion", "message_passing", "factorizable", "frequency")


def captioning(parser: ConfigDict | None = None) -> ConfigDict:
  """Returns a new config for the combined captioner at full size, on COCO.

  Args:
    parser: the parser's config, by default `parsing()`. It becomes `config.parser`,
      and is trained if `graphs.root` is set.

  Example:
    config = defaults.captioning()
    config.model.hidden = 512
    config.train.cross_entropy.update(epochs=10, learning_rate=3e-4)
  """
  config = ConfigDict()
  config.job = "captioning"
  config.seed = 0
  config.data = dict(
    source="coco",
    deep_pixels="robust",
    reduce_jpegs=True,
    tokenizer=dict(target="sgcap_jax.tokenizers:UnicodeTokenizer"),
    root=placeholder(str),
    captions=placeholder(str),
    file_column=placeholder(str),
    caption_column=placeholder(str),
    download=False,
    skip_bad=False,
    dir=placeholder(str),
    subset="all",
    genome=placeholder(str),
    max_images=placeholder(int),
    max_train_images=placeholder(int),
    max_val_images=placeholder(int),
    split_seed=0,
    val_fraction=0.1,
    test_fraction=0.1,
    scenes=2000,
    min_count=FieldReference(5),  # A reference keeps its type when set to None.
    count_val_words=False,
    max_length=FieldReference(16),
  )
  config.regions = dict(
    source="detr",
    files=placeholder(str),
    join_by="auto",
    count=36,
    backbone="timm/resnet50.a1_in1k",
    network=dict(target="sgcap_jax.vision:Backbone.load"),
    image_size=224,
    dtype=FieldReference("float32"),
  )
  config.detector = dict(
    weights="facebook/detr-resnet-50",
    image_size=FieldReference(640),
    threshold=FieldReference(0.5),
    quick=False,
  )
  config.graphs = dict(
    source="parser",
    maker=dict(target=""),
    parser=placeholder(str),
    root=placeholder(str),
    objects="auto",
    label_map="",
    files=placeholder(str),
    join_by="auto",
    missing="error",
    max_objects=36,
    max_relations=50,
    attributes=False,
    min_count=5,
    corrupt=dict(drop=0.0, rewire=0.0, predicates=0.0, labels=0.0, shuffle=0.0),
  )
  config.parser = copy.deepcopy(parser or parsing())
  del config.parser.job, config.parser.seed
  for key in _FROM_CAPTIONER:
    del config.parser.data[key]
  config.vectors = dict(file=placeholder(str), width=300)
  config.model = dict(
    target="sgcap_jax.models:CombinedCaptioner",
    hidden=1024,
    attention=512,
    dropout=0.5,
    normalize=True,
    encoder=dict(target="sgcap_jax.models:GatedGCN", hidden=1024, layers=2, gated=True),
    triple_encoder=dict(
      target="sgcap_jax.models:TripleEncoder", pooling="mean", count=10
    ),
  )
  config.train = dict(
    init_from=placeholder(str),
    focus=FieldReference(0.0),
    graph_only=FieldReference(0.0),
    dtype="auto",
    skip_padding=placeholder(bool),
    unroll=placeholder(bool),
    resident_features=placeholder(bool),
    **_loop(batch_size=64) | dict(accumulate=placeholder(int)),
    round_batch_size=False,
    cross_entropy=_stage(
      task=dict(
        target="sgcap_jax.tasks:CrossEntropy",
        label_smoothing=0.1,
        scheduled_sampling=0.0,
        sampling_increase=0.05,
        sampling_every=5,
      ),
      epochs=FieldReference(15.0),
      validate_every=FieldReference(1.0),
      learning_rate=FieldReference(5e-4),
      warmup_epochs=0.25,
    ),
    self_critical=_stage(
      task=dict(
        target="sgcap_jax.tasks:SelfCritical",
        reward=dict(target="sgcap_jax.metrics:CiderD.from_references"),
        samples=5,
        baseline="leave_one_out",
        temperature=1.0,
        dropout=True,
      ),
      epochs=FieldReference(15.0),
      learning_rate=5e-5,
      warmup_epochs=0.05,
    ),
  )
  config.decode = dict(
    method="beam",
    max_length=FieldReference(20),
    min_length=placeholder(int),
    beam_size=FieldReference(5),
    length_penalty=0.7,
    no_repeat_ngram=0,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    diversity=0.5,
    voters=32,
    voter_temperature=0.7,
    guidance=0.25,
  )
  config.evaluate = dict(
    batch_size=128,
    metrics="Bleu,METEOR,ROUGE_L,CIDEr",
    vectors=placeholder(str),
    spice_jars=placeholder(str),
    show=0,
  )
  return config


def parsing(preset: str = "labels", model: str | None = None) -> ConfigDict:
  """Returns a new config for training a scene-graph parser.

  Args:
    preset: `labels` reads labels and boxes, and needs no photographs. The others read
      pixels: `full` as the papers do, `small` on a laptop, `detector` through OWL-ViT,
      and `scenes` for the demo.
    model: `fusion`, `message_passing`, `factorizable` or `frequency`. By default it is
      `fusion` for `small` and `detector`, and otherwise `message_passing`.

  Example:
    parser = defaults.parsing("small", "factorizable")
    parser.train.relations.epochs = 4
    config = defaults.captioning(parser)
  """
  check_choice("The parser's preset", preset, _PRESETS)
  model = model or ("fusion" if preset in ("small", "detector") else "message_passing")
  check_choice("The parser", model, _MODELS)
  config = _full_parser()
  if model == "factorizable":
    _use_factorizable_net(config)
  elif model == "fusion":
    config.model = dict(
      target="sgcap_jax.models:Fusion",
      inputs="pixels,labels,geometry",
      hidden=512,
      fc_width=1024,
      dropout=0.3,
    )
  elif model == "frequency":
    config.model = dict(
      target="sgcap_jax.models:FrequencyBaseline",
      inputs="labels,pixels",
      pool_size=7,
      fc_width=4096,
      dropout=0.5,
    )
  if preset == "labels":
    _read_labels(config, model)
  elif preset != "full":
    _shrink(config)
  if preset == "small":
    _read_photographs(config, model)
  elif preset == "detector":
    _read_photographs(config, model)
    _read_detections(config, model)
  elif preset == "scenes":
    _read_scenes(config)
  return config


def _full_parser() -> ConfigDict:
  config = ConfigDict()
  config.job = "parsing"
  config.seed = 0
  config.data = dict(
    source="files",
    deep_pixels="robust",
    reduce_jpegs=True,
    root=placeholder(str),
    photos=placeholder(str),
    skip_bad=False,
    dir=placeholder(str),
    max_images=placeholder(int),
    split_seed=0,
    fold=0,
    val_fraction=0.1,
    test_fraction=0.1,
    scenes=3000,
    max_classes=150,
    max_predicates=50,
    shuffle_photos=False,
  )
  config.regions = dict(backbone="timm/vgg16.tv_in1k", image_size=608, cache=False)
  config.detector = dict(weights="", image_size=768)
  config.proposals = dict(
    sizes="64,128,256,512",
    ratios="0.5,1,2",
    width=512,
    min_side=16,
    before_nms=6000,
    count=300,
  )
  config.model = dict(
    target="sgcap_jax.models:MessagePassing",
    inputs="pixels",
    hidden=512,
    rounds=2,
    pooling="gated",
    pool_size=7,
    fc_width=4096,
    dropout=0.5,
  )
  config.inference = dict(max_objects=50, object_nms=1.0, triple_nms=1.0)
  falling_once = dict(schedule="step", decay=0.1, decay_every=2, warmup_epochs=0.0)
  config.train = dict(
    **_loop(batch_size=2),
    proposals=_stage(
      task=dict(anchors=256, border_anchors=False),
      epochs=3.0,
      learning_rate=1e-3,
      **falling_once,
    ),
    relations=_stage(
      task=dict(
        boxes=128,
        pairs=256,
        background_iou=0.5,
        hidden_labels=0.1,
        predicate_weight=1.0,
        box_weight=1.0,
        smooth_boxes=False,
        balance=0.0,
        as_annotated=False,
      ),
      epochs=4.0,
      learning_rate=1e-3,
      **falling_once,
    ),
  )
  config.train.optimizer.update(name="momentum", clip_norm=0)
  config.evaluate = dict(batch_size=4)
  return config


def _use_factorizable_net(config: ConfigDict) -> None:
  config.model = dict(
    target="sgcap_jax.models:FactorizableNet", hidden=512, pool_size=7, subgraphs=256
  )
  config.inference.update(object_nms=0.3, triple_nms=0.4)
  config.train.optimizer.update(name="nesterov", weight_decay=1e-5, clip_norm=10)
  config.train.relations.learning_rate = 0.01
  config.train.relations.task.update(
    boxes=256,
    pairs=512,
    background_iou=0.4,
    predicate_weight=2,
    box_weight=0.5,
    smooth_boxes=True,
    balance=0.5,
  )


def _use_adam(
  config: ConfigDict, batch_size: int, learning_rate: float, *epochs: float
) -> None:
  config.train.batch_size = batch_size
  config.train.optimizer.update(name="adam", weight_decay=0.05, clip_norm=1)
  for name, length in zip(("proposals", "relations"), epochs, strict=True):
    config.train[name].update(
      epochs=length, learning_rate=learning_rate, schedule="cosine", warmup_epochs=0.2
    )


def _resize_model(config: ConfigDict, **settings: Any) -> None:
  config.model.update({key: settings[key] for key in settings if key in config.model})


def _read_labels(config: ConfigDict, model: str) -> None:
  if model == "factorizable":
    raise UserError("Factorizable Net reads pixels: use the preset full or small.")
  _use_adam(config, 32, 2e-3, 1, 12)
  config.train.optimizer.weight_decay = 0.2
  _resize_model(config, hidden=256, pooling="gated_mean", dropout=0.4)
  config.model.inputs = "labels" if model == "frequency" else "labels,geometry"
  config.train.relations.task.update(boxes=16, pairs=24, hidden_labels=0.05)
  config.train.relations.validate_every = 3
  config.evaluate.batch_size = 16
  if model == "frequency":
    config.train.max_steps = 1  # It counts, and has nothing to learn.


def _shrink(config: ConfigDict) -> None:
  _resize_model(
    config, hidden=128, pooling="gated_mean", pool_size=3, fc_width=256, subgraphs=48
  )
  config.proposals.min_side = 4
  config.inference.object_nms = 0.3


def _read_photographs(config: ConfigDict, model: str) -> None:
  _use_adam(config, 8, 2e-3, 6, 10)
  config.train.optimizer.weight_decay = 1.0
  _resize_model(config, dropout=0.3)
  if model == "fusion":
    config.model.fc_width = 512
  config.regions.update(
    backbone="google/siglip2-base-patch16-224", image_size=224, cache=True
  )
  config.proposals.update(sizes="24,48,88,150", width=64, before_nms=600, count=100)
  config.train.proposals.task.border_anchors = True
  config.inference.max_objects = 32
  config.train.relations.task.update(boxes=32, pairs=128)
  for name in ("proposals", "relations"):
    config.train[name].validate_every = 2


def _read_detections(config: ConfigDict, model: str) -> None:
  config.detector.weights = "google/owlvit-base-patch32"
  config.inference.max_objects = 80
  config.inference.object_nms = 0.4
  config.train.optimizer.weight_decay = 0.5
  config.train.proposals.update(epochs=10, learning_rate=0.015, validate_every=10)
  task = config.train.relations.task
  task.update(boxes=40, pairs=512, as_annotated=True, predicate_weight=20)
  task.box_weight = 0  # A few hundred images could not better the detector's boxes.
  config.train.relations.validate_every = 10
  if model == "frequency":
    config.model.overlap = True
  elif model == "fusion":
    config.model.inputs = "pixels,geometry,rivals"
  elif model == "message_passing":
    config.model.inputs = "pixels,labels,geometry"


def _read_scenes(config: ConfigDict) -> None:
  _use_adam(config, 8, 3e-3, 3, 8)
  _resize_model(config, hidden=64, pool_size=4, fc_width=128, subgraphs=16, dropout=0)
  config.data.source = "scenes"
  if "rounds" in config.model:  # A union box is the same for both orders of a pair.
    config.model.inputs = "pixels,geometry"
  config.regions.update(backbone="tiny", image_size=96)
  config.proposals.update(
    sizes="12,18,42", ratios="1", width=32, before_nms=200, count=32
  )
  config.inference.max_objects = 8
  config.train.relations.task.update(boxes=12, pairs=32)
  config.train.proposals.validate_every = config.train.relations.validate_every = 4
  config.evaluate.batch_size = 32


def _loop(batch_size: int) -> dict[str, Any]:
  """Returns the settings of `config.train` that all stages share."""
  return dict(
    batch_size=batch_size,
    accumulate=1,
    max_steps=placeholder(int),
    log_every=20,
    checkpoint_every=1000,
    profile=False,
    accept_edited_code=False,
    parallel="shard_map",
    optimizer=dict(
      name="adam",
      b1=0.9,
      b2=0.999,
      eps=1e-8,
      weight_decay=0.0,
      clip_norm=1.0,
      clip_value=0.0,
    ),
  )


def _stage(**settings: Any) -> dict[str, Any]:
  """Returns one stage's settings, with the default learning-rate schedule."""
  shared = dict(
    schedule="cosine",
    warmup_steps=0,
    decay=0.8,
    decay_every=3,
    validate_every=1.0,
    patience=5,
  )
  return shared | settings
