"""The settings that every config starts from. `docs/configuration.md` explains them."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

__all__ = ["captioning"]


def captioning() -> ConfigDict:
  """The combined captioner at full size, on COCO."""
  config = ConfigDict()
  config.seed = 0
  config.data = dict(
    source="coco",
    root=placeholder(str),
    captions=placeholder(str),
    dir=placeholder(str),
    max_images=placeholder(int),
    split_seed=0,
    val_fraction=0.1,
    test_fraction=0.1,
    scenes=2000,
    min_count=5,
    max_length=16,
  )
  config.regions = dict(source="grid", backbone="timm/resnet50.a1_in1k", image_size=224)
  config.graphs = dict(
    source="files",
    files=placeholder(str),
    missing="error",
    max_objects=36,
    max_relations=50,
    min_count=5,
  )
  config.vectors = dict(file=placeholder(str), width=300)
  config.model = dict(
    target="sgcap_jax.models:CombinedCaptioner",
    hidden=1024,
    attention=512,
    dropout=0.5,
    encoder=dict(target="sgcap_jax.models:GatedGCN", hidden=1024, layers=2, gated=True),
    triple_encoder=dict(
      target="sgcap_jax.models:TripleEncoder", pooling="mean", count=10
    ),
  )
  config.train = dict(
    init_from=placeholder(str),
    batch_size=64,
    accumulate=1,
    max_steps=placeholder(int),
    log_every=20,
    checkpoint_every=1000,
    parallel="shard_map",
    dtype="auto",
    skip_padding=placeholder(bool),
    optimizer=dict(
      name="adam",
      b1=0.9,
      b2=0.999,
      eps=1e-8,
      weight_decay=0.0,
      clip_norm=1.0,
      clip_value=0.0,
    ),
    cross_entropy=_stage(
      task=dict(
        target="sgcap_jax.tasks:CrossEntropy",
        label_smoothing=0.1,
        scheduled_sampling=0.0,
        sampling_increase=0.05,
        sampling_every=5,
      ),
      epochs=15.0,
      learning_rate=5e-4,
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
      epochs=15.0,
      learning_rate=5e-5,
      warmup_epochs=0.05,
    ),
  )
  config.decode = dict(
    method="beam",
    max_length=20,
    beam_size=5,
    length_penalty=0.7,
    no_repeat_ngram=0,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
  )
  config.evaluate = dict(batch_size=128, metrics="Bleu,METEOR,ROUGE_L,CIDEr", show=0)
  return config


def _stage(**settings: Any) -> dict[str, Any]:
  shared = dict(
    schedule="cosine", decay=0.8, decay_every=3, validate_every=1.0, patience=5
  )
  return shared | settings
