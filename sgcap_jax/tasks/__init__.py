"""Training tasks: the losses and validation scores of captioners and parsers."""

from sgcap_jax.structs import Totals
from sgcap_jax.tasks._caption_losses import CrossEntropy, SelfCritical
from sgcap_jax.tasks._captioning import Captioning, CaptionTask
from sgcap_jax.tasks._parsing import Parsing
from sgcap_jax.tasks._proposals import Proposals
from sgcap_jax.tasks._relations import Relations
from sgcap_jax.tasks._task import Task, example_keys

__all__ = [
  "CaptionTask",
  "Captioning",
  "CrossEntropy",
  "Parsing",
  "Proposals",
  "Relations",
  "SelfCritical",
  "Task",
  "Totals",
  "example_keys",
]
