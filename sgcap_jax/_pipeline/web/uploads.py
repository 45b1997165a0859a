"""Keeps the latest uploaded photographs, and captions them for the page."""

import collections
import contextlib
import dataclasses
import io
import logging
import secrets
from typing import NamedTuple

from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.photos import drawing
from sgcap_jax._pipeline.photos.captioner import Describer, PhotoCaptioner
from sgcap_jax._pipeline.photos.descriptions import Description
from sgcap_jax._pipeline.sources.perception import Perceived, Resized, load_photo
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Json, Record

_log = logging.getLogger(__name__)
KEPT = 64
_SIDE = 1280  # The copy that is kept to show and to draw on is no larger.
# Pillow knows other formats, but gives some of them to programs such as Ghostscript.
_FORMATS = (
  "JPEG",
  "PNG",
  "WEBP",
  "AVIF",
  "GIF",
  "TIFF",
  "BMP",
  "PPM",
  "JPEG2000",
  "HEIF",
)
_OPTIONS = ("graph", "focus")


class UnknownPhotoError(UserError):
  """No uploaded photograph has the id that a request names."""


class _Upload(NamedTuple):
  seen: Perceived
  jpeg: bytes  # upright, and at most `_SIDE` pixels long


class Uploads:
  """A captioner, and what it saw in the latest photographs. One thread may use it."""

  def __init__(self, describer: Describer) -> None:
    self._describer = describer
    self._captioner = PhotoCaptioner(describer, describer.seed)
    self._latest = collections.OrderedDict[str, _Upload]()

  def abilities(self) -> Record:
    """Says what the model can be asked for, and lists the labels that it knows."""
    model = self._describer.model
    return {
      "takes_focus": model.takes_focus,
      "reads_graphs": self._describer.reads_graphs,
      "obeys_graphs": model.obeys_graphs,
      "reads_attributes": model.settings.sources.graphs.attributes,
      "labels": list(model.lexicon.labels.words),
    }

  def warm_up(self) -> None:
    """Compiles each kind of request, so that no visitor waits for the compiler."""
    _log.info("Compiling the model. Later starts will be faster.")
    seen = self._captioner.perceive(Image.new("RGB", (64, 64), "grey"))
    self._captioner(seen)
    known = self._describer.model.lexicon.labels.words or ("dog",)
    for label in [x for x in known if x not in seen.graph.labels][:10]:
      with contextlib.suppress(UserError):  # The captions may not have this label.
        graph = {"objects": [label]} if self._describer.reads_graphs else None
        self._captioner(seen, graph=graph)
        if self._describer.model.takes_focus:
          self._captioner(seen, focus=label)
          self._captioner(seen, graph=graph, focus=label)
        return

  def add(self, content: bytes) -> Record:
    """Runs the vision networks on a file's bytes. Returns its id and description."""
    _check_is_picture(content)
    perception = self._describer.perception

    def resized_and_shown(photo: photos.Photo) -> tuple[Resized, bytes]:
      resized = perception.resize(photo)
      photo.image.thumbnail((_SIDE, _SIDE))
      photo.image.save(file := io.BytesIO(), "JPEG", quality=95)
      return resized, file.getvalue()

    def decode(file: Path | Image.Image) -> tuple[Resized, bytes]:
      assert not isinstance(file, Image.Image)
      return perception.decoding.decode(file, resized_and_shown)

    resized, jpeg = load_photo(content, decode)
    photo_id = secrets.token_hex(16)
    self._latest[photo_id] = _Upload(perception.extract([resized])[0], jpeg)
    while len(self._latest) > KEPT:
      self._latest.popitem(last=False)
    return self.caption(photo_id, {})

  def caption(self, photo_id: str, options: Json) -> Record:
    """Describes a photograph, given any `graph` and `focus` in `options`."""
    width, height = self._find(photo_id).seen.size
    description = dataclasses.asdict(self._describe(photo_id, options))
    return {"photo": photo_id, "width": width, "height": height, **description}

  def jpeg(self, photo_id: str) -> bytes:
    return self._find(photo_id).jpeg

  def drawing(self, photo_id: str, options: Json, as_svg: bool) -> bytes:
    """Draws what `caption` gives, as SVG or PNG."""
    seen, jpeg = self._find(photo_id)
    parts = Image.open(io.BytesIO(jpeg)), self._describe(photo_id, options), seen.size
    if as_svg:
      return drawing.draw_svg(*parts).encode()
    drawing.draw(*parts).save(file := io.BytesIO(), "PNG")
    return file.getvalue()

  def _describe(self, photo_id: str, options: Json) -> Description:
    if not isinstance(options, dict) or options.keys() - set(_OPTIONS):
      raise UserError(
        f"A request is a JSON object with any of the keys {some(_OPTIONS)}."
      )
    return self._captioner(self._find(photo_id).seen, **options)

  def _find(self, photo_id: str) -> _Upload:
    if photo_id not in self._latest:
      raise UnknownPhotoError(
        f"The server does not have that photograph, as it keeps only the latest {KEPT} "
        "since it started. Send it again."
      )
    self._latest.move_to_end(photo_id)
    return self._latest[photo_id]


def _check_is_picture(content: bytes) -> None:
  formats = [name for name in _FORMATS if name in Image.OPEN]
  try:
    Image.open(io.BytesIO(content), formats=formats)
  except Image.DecompressionBombError as error:
    raise UserError(f"The picture is too large. {error}") from error
  except Exception as error:  # Pillow's decoders raise many kinds of error.
    raise UserError(
      f"The file is no picture in a format that is read: {', '.join(formats)}."
    ) from error
