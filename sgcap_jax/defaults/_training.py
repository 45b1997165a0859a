"""The settings of the training loop, whatever it trains."""

from typing import Any

from ml_collections.config_dict import placeholder


def loop(batch_size: int) -> dict[str, Any]:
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


def stage(**settings: Any) -> dict[str, Any]:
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
