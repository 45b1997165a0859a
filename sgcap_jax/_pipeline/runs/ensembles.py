"""The weights of one run, or of several as an ensemble, ready to decode with."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.captioning.captioner import make_model
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.workdir import Checkpoint, Workdir
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import hosts
from sgcap_jax._text.vocabulary import UNK, Vocabulary
from sgcap_jax.models._captioners.ensemble import Ensemble
from sgcap_jax.tasks import Captioning


class EnsembleRuns:
  """The runs that decode together. The first decides the data and the decoding.

  Each is taken at the `checkpoint`, named as for `Workdir.choose`.
  """

  def __init__(
    self, first: Workdir, others: Sequence[Workdir] = (), checkpoint: str | None = None
  ) -> None:
    self.first, self.runs = first, [first, *others]
    for run in self.runs:
      if run.config().job != "captioning":
        raise UserError(f"{run.path} holds a parser, not a captioner.")
    # Chosen once, since a running job may save between two hosts' looks.
    chosen = hosts.on_leader(lambda: [run.choose(checkpoint) for run in self.runs])
    self.checkpoints = [Checkpoint(*x) for x in chosen]
    self._lexicons = [run.lexicon() for run in self.runs]
    for run, lexicon in zip(others, self._lexicons[1:], strict=True):
      run.check_same_features(first.fingerprints())
      if lexicon.words.words != self._lexicons[0].words.words:
        raise UserError(
          f"{run.path} has another vocabulary than {first.path}. The members of an "
          "ensemble must be trained on the same captions, with one data.min_count."
        )

  def checkpoint_changes(self) -> list[str]:
    """Says so if the first's checkpoint is not its best, which training may change."""
    stage, step, _ = chosen = self.checkpoints[0]
    is_best = hosts.on_leader(lambda: _is_best(self.first, chosen))
    return [] if is_best else [f"the checkpoint is {stage}:{step}"]

  def changes(self) -> list[str]:
    """How decoding with these differs from decoding with the first alone."""
    changes = []
    for run, best in zip(self.runs[1:], self.checkpoints[1:], strict=True):
      changes.append(f"in an ensemble with {run.path}, {best.stage} step {best.step}")
      other_data = run.data_changes(self.first.fingerprints())
      changes += [f"for {run.path.name}, {change}" for change in other_data]
    return changes

  def lexicon(self) -> Lexicon:
    """The words, and the labels that any member knows."""
    labels = dict.fromkeys(word for x in self._lexicons for word in x.labels.words)
    return dataclasses.replace(self._lexicons[0], labels=Vocabulary(labels))

  def load(self, assembly: Assembly) -> tuple[Captioning, Params]:
    """The model and its parameters, for batches that `lexicon` has encoded."""
    params = [
      x.params(best) for x, best in zip(self.runs, self.checkpoints, strict=True)
    ]
    if len(params) == 1:
      return assembly.captioning, params[0]
    models, ids, tables = [], [], []
    for run, lexicon in zip(self.runs, self._lexicons, strict=True):
      stored = run.config()
      models.append(make_model(stored.model, lexicon, stored.train.focus))
      own = assembly.lexicon.labels.positions_in(lexicon.labels)
      ids.append(tuple(np.where(own < 0, UNK, own).tolist()))
      if (vectors := lexicon.label_vectors()) is not None:
        tables.append(vectors[list(ids[-1])])
    ends = itertools.accumulate((table.shape[1] for table in tables), initial=0)
    captioning = dataclasses.replace(
      assembly.captioning,
      model=Ensemble(tuple(models), tuple(ids), tuple(itertools.pairwise(ends))),
      label_vectors=np.hstack(tables) if tables else None,
    )
    return captioning, {f"members_{n}": own for n, own in enumerate(params)}


def _is_best(run: Workdir, checkpoint: Checkpoint) -> bool:
  try:
    return run.best()[:2] == tuple(checkpoint[:2])
  except UserError:  # Another checkpoint opens all the same.
    return False
