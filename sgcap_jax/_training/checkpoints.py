"""A stage's checkpoints: Orbax keeps the two latest and the best."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from sgcap_jax._training.state import TrainState


class Checkpoints:
  """Saves go on in the background. Only that of a new best carries a score."""

  def __init__(self, directory: Path, writes: bool = True) -> None:
    best = policies.BestN(get_metric_fn=_score, n=1)
    options = ocp.CheckpointManagerOptions(
      best_fn=_score,
      preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(2), best]),
      create=writes,
      cleanup_tmp_directories=writes,
    )
    self._manager = ocp.CheckpointManager(directory.absolute(), options=options)

  def close(self) -> None:
    self._manager.close()

  def save(self, state: TrainState, step: int, best_score: float | None) -> None:
    metrics = {} if best_score is None else {"score": best_score}
    args = ocp.args.Composite(state=ocp.args.StandardSave(state))
    self._manager.save(step, args=args, metrics=metrics, force=True)

  def latest(self, like: TrainState, sharding: Any) -> TrainState | None:
    step = self._manager.latest_step()
    if step is None:
      return None
    restore = ocp.args.StandardRestore(_abstract(like, sharding))
    return self._manager.restore(step, args=ocp.args.Composite(state=restore))["state"]

  def best(self) -> tuple[float, int] | None:
    """The best validation score and its step, if there has been a validation."""
    step = self._manager.best_step()
    metrics = None if step is None else self._manager.metrics(step)
    return (metrics["score"], step) if metrics else None

  def params(self, step: int, sharding: Any) -> Any:
    """The weights alone, for which no model or optimiser need be known."""
    path = self._manager.directory / str(step) / "state"
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
      item = {"params": _abstract(reader.metadata(path).tree["params"], sharding)}
      restore = ocp.args.PyTreeRestore(
        item, ocp.checkpoint_utils.construct_restore_args(item), partial_restore=True
      )
      return reader.restore(path, args=restore)["params"]


@contextlib.contextmanager
def reading(directory: Path) -> Iterator[Checkpoints]:
  with contextlib.closing(Checkpoints(directory, writes=False)) as checkpoints:
    yield checkpoints


def _abstract(tree: Any, sharding: Any) -> Any:
  """Shapes on today's devices, which need not be those that saved."""
  return jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
  )


def _score(metrics: Any) -> float:
  return metrics.get("score", float("-inf"))
