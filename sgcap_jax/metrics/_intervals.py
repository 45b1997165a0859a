"""Estimates a mean over images and seeds, with its interval and significance."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError


class Estimate(NamedTuple):
  """A mean, and how sure it is. `metrics.estimate` makes one.

  Attributes:
    mean: the mean of the values.
    interval: the ends of its 95% interval; None if there is only one value.
    p: the two-sided probability of a mean so far from 0, were the true one 0.
  """

  mean: float
  interval: tuple[float, float] | None
  p: float | None


def estimate(values: ArrayLike) -> Estimate:
  """Estimates the mean of [N] values, or of [seeds, images] values, by Student's t.

  For a paired test, pass the differences. With two axes, the variances of the mean over
  each are added, with the degrees of freedom of Satterthwaite 1946. The interval then
  covers the choice of both, and errs on the wide side.

  Example:
    ours, theirs = np.array([[1.1, 0.7, 0.9], [1.2, 0.6, 1.0]]), [[1.0, 0.6, 0.7]]
    print(metrics.estimate(ours - theirs).interval)
  """
  from scipy import special  # It is slow to import.

  table = np.atleast_2d(np.asarray(values, float))
  if table.ndim != 2 or not table.size or not np.isfinite(table).all():
    raise UserError("estimate needs finite numbers, in one or two axes.")
  mean = float(table.mean())
  margins = [x for x in (table.mean(axis=0), table.mean(axis=1)) if len(x) > 1]
  if not margins:
    return Estimate(mean, None, None)
  variances = np.array([x.var(ddof=1) / len(x) for x in margins])
  if not (variance := variances.sum()):
    return Estimate(mean, (mean, mean), float(mean == 0))
  freedom = 1 / ((variances / variance) ** 2 / [len(x) - 1 for x in margins]).sum()
  half = float(special.stdtrit(freedom, 0.975) * np.sqrt(variance))
  p = 2 * special.stdtr(freedom, -abs(mean) / np.sqrt(variance))
  return Estimate(mean, (mean - half, mean + half), float(p))
