"""Chooses a predicate that is likely true, from those that captions are likely to say.

Captions put one fact in many ways, as "on", "sitting on" and "parked on", and a parser
that learned from them divides its probability among those. Nor do captions say which of
two men rides the horse, so that parser learns too little about where things must be.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _boxes

# Any other predicate implies what follows its first word, as "sit on" implies "on".
_IMPLIES = {
  **dict.fromkeys(("ride", "down", "on top of", "on side of"), "on"),
  **dict.fromkeys(("inside", "in middle of"), "in"),
  **dict.fromkeys(("swing", "carry"), "hold"),
  **dict.fromkeys(("have", "hold", "wear", "contain", "cover in"), "with"),
  **dict.fromkeys(("next to", "beside", "by", "in front of", "behind"), "near"),
  **dict.fromkeys(("play with", "look at", "fly in", "talk on", "work on"), ""),
  "ride on": "ride",
}
_SURE = 0.55  # A predicate yields to a vaguer one if it has less than this probability.
# What is on or in something has this share of its box's lowest quarter in that box.
_LEAST_RESTING = 0.15
_LEAST_POSSESSED = 0.3  # What is held or had has this share of its box in its owner's.
_EXCLUSIVE = {"ride", "fly", "wear", "hold", "swing", "carry", "hit", "throw", "use"}


def _implied(predicate: str) -> list[str]:
  """Lists a predicate and all that it implies, with the vaguest last."""
  vaguer = _IMPLIES.get(predicate, predicate.partition(" ")[2])
  return [predicate, *(_implied(vaguer) if vaguer else [])]


def exclusive_acts(predicate: str) -> set[str]:
  """Returns what a predicate implies that only one subject can do to an object."""
  return _EXCLUSIVE.intersection(_implied(predicate))


class Predicates:
  """The P predicates of a parser, with what each implies.

  Args:
    words: the predicates, with their verbs in the base form.
  """

  def __init__(self, words: Sequence[str]) -> None:
    implied = [_implied(x) for x in words]
    self._implies = np.array([[x in row for x in words] for row in implied], np.float32)
    self._depths = np.array([len(x) for x in implied])
    self._rests = np.array([x[-1] in ("on", "in") for x in implied])
    self._possesses = np.array([x[-1] == "with" for x in implied])

  def chances(self, probabilities: Array, subjects: Array, objects: Array) -> Array:
    """Sums, for each predicate, the probabilities of all that imply it.

    Args:
      probabilities: [E, P] that a caption would say each predicate of E pairs.
      subjects: [E, 4] the pairs' first boxes.
      objects: [E, 4] their second boxes.

    Returns:
      [E, P], in which a predicate that the two boxes rule out counts as 0.
    """
    feet = jnp.asarray(subjects).at[:, 1].set((subjects[:, 1] + 3 * subjects[:, 3]) / 4)
    cannot_rest = ~_lies_in(feet, objects, _LEAST_RESTING)
    cannot_possess = ~_lies_in(objects, subjects, _LEAST_POSSESSED)
    is_ruled_out = cannot_rest & self._rests | cannot_possess & self._possesses
    return jnp.where(is_ruled_out, 0, probabilities) @ self._implies

  def choose(self, chances: Array) -> tuple[Array, Array]:
    """Picks in each of [E, P] rows the most exact sure predicate, else the likeliest.

    Returns:
      The [E] predicates' positions, and their chances.
    """
    chosen = (chances + self._depths * (chances >= _SURE)).argmax(axis=1)
    return chosen, chances[jnp.arange(len(chosen)), chosen]


def _lies_in(inner: Array, outer: Array, share: float) -> Array:
  """Tells, as [E, 1], whether that share of each inner box lies in its outer box."""
  return (_boxes.intersection(inner, outer) >= share * _boxes.area(inner))[:, None]
