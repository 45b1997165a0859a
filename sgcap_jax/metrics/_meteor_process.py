"""pycocoevalcap's METEOR process, extended to give each image's counts."""

from collections.abc import Hashable

import numpy as np
from pycocoevalcap.meteor.meteor import Meteor

from sgcap_jax._errors import UnavailableError


class CountingMeteor(Meteor):
  """It needs `_stat`, `lock` and `meteor_p`, so pycocoevalcap's version is pinned."""

  def measure(
    self, references: dict[Hashable, list[str]], results: dict[Hashable, list[str]]
  ) -> tuple[tuple[float, list[float]], np.ndarray]:
    """Returns the score with each image's, and the [images, 23] counts of matches."""
    self._counts: list[list[float]] = []
    try:
      scores = self.compute_score(references, results)
    except (OSError, ValueError) as error:
      raise UnavailableError(f"its Java process failed ({error})") from error
    finally:
      if self.lock.locked():  # After a failure, `__del__` would hang on it.
        self.lock.release()
    return scores, np.array(self._counts)

  def _stat(self, caption: str, truths: list[str]) -> str:
    # The jar reads "|||" as a separator.
    caption, *truths = (x.replace("|||", "| | |") for x in (caption, *truths))
    line = super()._stat(caption, truths)
    self._counts.append([float(count) for count in line.split()])
    return line

  def close(self) -> None:
    """Ends the process. After a failure, `__del__` would raise on the broken pipe."""
    self.meteor_p.kill()
    self.meteor_p.communicate()
