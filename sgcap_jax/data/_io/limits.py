"""Limits on the sizes of inputs, each far above what any real data set has."""

from sgcap_jax._errors import UserError

RECORD = "characters in a record"
_MOST = {
  "characters in a caption": 20_000,
  "words in a caption": 4000,
  "captions of an image": 1000,
  "characters in a name": 1000,
  "bytes in a packed photograph": 2**30,
  "boxes": 2000,
  "relations": 100_000,
  "numbers in a feature": 16_384,
  "words in a vocabulary": 65_000,
  RECORD: 2**26,
}


def most(what: str) -> int:
  return _MOST[what]


def check(count: int, what: str, where: str) -> None:
  if count > _MOST[what]:
    raise UserError(f"{where}: {count:,} {what}; the limit is {_MOST[what]:,}.")
