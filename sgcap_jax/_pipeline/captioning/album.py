"""A folder of drawings, in which nobody's own file is written over."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable

from etils.epath import Path
from PIL import Image, PngImagePlugin

from sgcap_jax._runtime import storage
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._store import digests

_SOURCE, _PIXELS = "sgcap source", "sgcap pixels"  # keys of a PNG's text
_MARKED_SVG = re.compile(r"(.*)<!-- sgcap (\w+) (\w+) -->\n", re.DOTALL)


class Album:
  """A folder of drawings. One replaces only an unedited one of the same source."""

  def __init__(self, folder: Path, photographs: Iterable[Path], by: str = "") -> None:
    """`by` names the captioner. A drawing keeps a hash of it and the photograph."""
    folder.mkdir(parents=True, exist_ok=True)
    self._folder, self._by = folder, by
    resolved = (storage.absolute(str(path)) for path in photographs)
    self._taken = {path.name.lower() for path in resolved if path.parent == folder}
    self._earlier = {path.name.lower(): path for path in storage.children(folder)}
    self._source_of = functools.cache(_source_of)

  def add(self, photograph: Path, picture: Image.Image | str) -> Path:
    """Saves a picture as PNG, or the text of one as SVG."""
    source = digests.of_value([self._by, digests.of_files([photograph], None)])
    ending = photo_files.DRAWING[isinstance(picture, str)]
    path = self._place(photograph.stem[:60], ending, source)
    self._taken.add(path.name.lower())
    with storage.replacing(path) as scratch:
      if isinstance(picture, str):
        mark = f"<!-- sgcap {source} {digests.of_value(picture)} -->\n"
        scratch.write_bytes((picture + mark).encode())
      else:
        text = PngImagePlugin.PngInfo()
        text.add_text(_SOURCE, source)
        text.add_text(_PIXELS, _pixel_digest(picture))
        picture.save(scratch, compress_level=1, pnginfo=text)
    return path

  def _place(self, stem: str, ending: str, source: str) -> Path:
    numbers = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
    names = (f"{stem}{number}{ending}" for number in numbers)
    return next(
      self._earlier.get(key, self._folder / name)
      for name in names
      if (key := name.lower()) not in self._taken
      and (key not in self._earlier or self._source_of(self._earlier[key]) == source)
    )


def _source_of(path: Path) -> str | None:
  """What a drawing was made from, if it is ours and is as we left it."""
  try:
    if path.suffix == ".svg":
      marked = _MARKED_SVG.fullmatch(path.read_bytes().decode())
      return marked[2] if marked and marked[3] == digests.of_value(marked[1]) else None
    with path.open("rb") as file, Image.open(file, formats=["PNG"]) as picture:
      if _PIXELS in picture.info and picture.info[_PIXELS] == _pixel_digest(picture):
        return picture.info.get(_SOURCE)
  except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
    pass
  return None


def _pixel_digest(picture: Image.Image) -> str:
  return hashlib.sha256(picture.tobytes()).hexdigest()[:24]
