"""The default config of a captioning run."""

import copy

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from sgcap_jax.defaults._parsing import parsing
from sgcap_jax.defaults._training import loop, stage

# A captioner's config holds a parser's without these keys, for which its own stand in.
_FROM_CAPTIONER = (
  *("source", "root", "photos", "dir", "scenes", "skip_bad"),
  *("deep_pixels", "reduce_jpegs"),
)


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
    download=False,
    skip_bad=False,
    dir=placeholder(str),
    subset="all",
    genome=placeholder(str),
    max_images=placeholder(int),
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
  )
  config.detector = dict(
    weights="facebook/detr-resnet-50", image_size=640, threshold=0.5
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
    dtype="auto",
    skip_padding=placeholder(bool),
    unroll=placeholder(bool),
    resident_features=placeholder(bool),
    **loop(batch_size=64) | dict(accumulate=placeholder(int)),
    round_batch_size=False,
    cross_entropy=stage(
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
    self_critical=stage(
      task=dict(
        target="sgcap_jax.tasks:SelfCritical",
        reward=dict(target="sgcap_jax.metrics:CiderD.from_references"),
        samples=5,
        baseline="leave_one_out",
        temperature=1.0,
        dropout=True,
      ),
      epochs=15.0,
      learning_rate=5e-5,
      warmup_epochs=0.05,
    ),
  )
  config.decode = dict(
    method="beam",
    max_length=FieldReference(20),
    min_length=placeholder(int),
    beam_size=5,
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
