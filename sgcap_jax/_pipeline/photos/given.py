"""Reads a photograph and a focus, in the forms in which users give them."""

import io
import itertools
import os
import re
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO, TypeVar

import jax
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax._text import english, phrases
from sgcap_jax._text.focus import refuse_denial
from sgcap_jax._text.phrases import Phrase
from sgcap_jax._text.tuples import caption_tuples
from sgcap_jax.data._captions.formats import triples as typed_triples
from sgcap_jax.data._images import photos
from sgcap_jax.data._io import fields
from sgcap_jax.data._records import Json

Bytes = bytes | bytearray | memoryview
Photo = str | os.PathLike[str] | Bytes | BinaryIO | Image.Image | np.ndarray | jax.Array
T = TypeVar("T")


def is_one(photo: object) -> bool:
  """Tells whether this is one photograph, and not several."""
  if isinstance(photo, np.ndarray | jax.Array):
    return photo.ndim != 4
  is_file = isinstance(photo, str | os.PathLike | Bytes) or hasattr(photo, "read")
  return is_file or not isinstance(photo, Iterable)


def load_photo(photo: Photo, decode: Callable[[Path | Image.Image], T]) -> T:
  """Gives `decode` a photograph as a path or as a Pillow image."""
  if isinstance(photo, str | os.PathLike):
    return decode(Path(photo).expanduser())
  if isinstance(photo, io.TextIOBase):
    raise UserError("The photograph's file is open as text. Open it with 'rb'.")
  if hasattr(photo, "read"):
    if isinstance(photo, io.IOBase) and photo.seekable():
      photo.seek(0)  # A buffer that was just written is at its end.
    photo = photo.read()
  if not isinstance(photo, Bytes):
    return decode(photos.as_image(photo))
  # Bytes are decoded from a temporary file, so that they give a file's very pixels.
  with tempfile.NamedTemporaryFile() as file:
    file.write(photo)
    file.flush()
    try:
      return decode(Path(file.name))
    except UserError as error:
      raise UserError(str(error).replace(file.name, "in these bytes")) from error


_LONGEST = 200  # characters
_ADVICE = "Give one object, as in 'red car', or one triple, as in 'dog, on, sofa'."


def read_focus(given: Json) -> tuple[str, ...]:
  """Reads a focus as an object's words, or as a triple's three parts."""
  if isinstance(given, Mapping) and "label" in given:
    return (fields.label(given, "label", "focus"),)
  if not isinstance(given, str):
    return typed_triples.parse([given], "focus")[0]
  if len(given) > _LONGEST:
    raise UserError(f"A focus has at most {_LONGEST} characters.")
  text = unicodedata.normalize("NFKC", given).strip().strip("()[]<>")
  refuse_denial(text)
  parts = [part for part in re.split(r"[,|;\t]|-+>|→", text) if part.strip()]
  if len(parts) == 1:
    return _split_phrase(text)
  if len(parts) != 3:
    raise UserError(
      f"The focus {fields.shown(given)} has {len(parts)} parts. {_ADVICE}"
    )
  return tuple(parts)


def _split_phrase(text: str) -> tuple[str, ...]:
  """Makes "two black dogs on a sofa" into "2 black dogs", "on" and "sofa"."""
  stated = caption_tuples(text)
  triples = [x for x in stated if len(x) == 3]
  if len(triples) > 1:
    raise UserError(
      f"The focus {fields.shown(text)} states {len(triples)} triples. {_ADVICE}"
    )
  if not triples:
    return (text,)
  subject, predicate, target = triples[0]
  nouns = phrases.split(text)
  if any(x.text == "by" for x in nouns) and not predicate.endswith("by"):
    nouns.reverse()  # A passive names its subject last.
  first = next(x for x in nouns if x.text == subject)
  last = next(x for x in reversed(nouns) if x.text == target)
  # Other attributes stand apart from their noun, as in "the dog on the sofa is black".
  attached = {(x.text, attribute) for x in nouns for attribute in x.attributes}
  apart = [x for x in stated if len(x) == 2 and x not in attached]
  return _described(first, apart), predicate, _described(last, apart)


def _described(noun: Phrase, apart: Sequence[tuple[str, ...]]) -> str:
  """Writes a noun after its count and attributes: "several black and white dogs"."""
  words = [noun.determiner] if noun.determiner in english.COUNTS else []
  attributes = [*noun.attributes, *(x for owner, x in apart if owner == noun.text)]
  for before, attribute in itertools.pairwise(["", *attributes]):
    words += ["and"] * ({before, attribute} <= english.COLOURS) + [attribute]
  return " ".join([*words, noun.text])
