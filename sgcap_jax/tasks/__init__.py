"""Training tasks: the losses and validation scores of captioners and parsers."""

from sgcap_jax.structs import Totals
from sgcap_jax.tasks._captioning import (
  Captioning,
  CaptionTask,
  CrossEntropy,
  SelfCritical,
)
from sgcap_jax.tasks._parser_tasks import Proposals, Relations
from sgcap_jax.tasks._parsing import Parsing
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
