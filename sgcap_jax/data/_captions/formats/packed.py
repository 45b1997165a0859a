"""Reads captions that lie beside their photographs, in Parquet or WebDataset's tars.

An image's `file_name` is the virtual path of its photograph, as in `packed_photos`.
"""

import gzip
import io
import itertools
import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions.formats import rows
from sgcap_jax.data._captions.formats.columns import CaptionSource, Naming
from sgcap_jax.data._io import containers, fields, limits, names, packed_photos
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage, Json, Record

if TYPE_CHECKING:
  import pyarrow

_TEXT_SUFFIXES = (".txt", ".text", ".caption", ".captions")
_TOP_MEMBERS = 1000  # A tar has captions if one is among so many of its files.
_LONGEST_NAME = 500


class _Photo(NamedTuple):
  """A photograph in a container."""

  format: str
  position: Sequence[int]
  digest: str
  name: str | None


def has_photos(source: CaptionSource) -> bool:
  """Tells whether a Parquet file has photographs, or a tar has some with texts."""
  if containers.is_parquet(source.path):
    with containers.open_parquet(source.path) as file:
      return bool(_photo_columns(file.schema_arrow))
  with containers.open_tar(source.path) as tar:
    kinds = set()
    for member in itertools.islice(containers.members_of(tar), _TOP_MEMBERS):
      kinds.add("photo" if names.has_suffix(member.name) else _is_text(member.name))
      if kinds >= {"photo", True}:
        return True
  return False


def read_parquet(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  """Reads a Parquet table, whose rows hold their photographs or name their files."""
  return _read(source, _parquet_rows(source, issues), issues)


def read_tar(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  """Reads a tar in which `1.jpg` has its captions in `1.txt`, or else in `1.json`."""
  return _read(source, _tar_rows(source, issues), issues)


def merged(images: Iterable[CaptionedImage]) -> list[CaptionedImage]:
  """Merges the rows of one packed photograph, and gives its namesakes other ids.

  A data set may repeat a photograph for each caption, or call them all `image.jpg`.
  """
  kept: list[CaptionedImage] = []
  by_contents: dict[tuple[str | None, ...], CaptionedImage] = {}
  ids = set()
  for image in images:
    if digest := packed_photos.digest_in(image.file_name):
      key = image.image_id, digest, image.split, image.file_split
      if (first := by_contents.setdefault(key, image)) is not image:
        first.captions += image.captions
        first.triples += image.triples
        continue
      while image.image_id in ids:
        image.image_id += f"-{digest[:8]}"
      ids.add(image.image_id)
    kept.append(image)
  return kept


def _read(
  source: CaptionSource, table: Iterable[rows.Row], issues: DataIssues
) -> list[CaptionedImage]:
  images = rows.read(table, issues)
  for image in images:
    if packed_photos.digest_in(path := f"{source.path}/{image.file_name}"):
      image.file_name = path
  return merged(images)


def _packed_row(
  record: Record, photo: _Photo, where: str, objects: rows.Objects
) -> Iterator[rows.Row]:
  """Yields the row of a packed photograph, whose other values are in `record`.

  A photograph without a name takes that in a column, or else is named by its bytes.
  """
  if not (cells := objects.cells(record, where, is_packed=True)):
    return
  name = photo.name or next(filter(_is_name, cells.get("file_name", ())), "")
  parts = names.clean_path(str(name)[-_LONGEST_NAME:]).split("/")
  name = "/".join(x for x in parts if x not in ("", ".", "..")) or photo.digest[:16]
  path = packed_photos.inner_path(photo.format, photo.position, photo.digest, name)
  ids = [*filter(_is_name, cells.get("image_id", ()))] or [names.id_of_photo(name)]
  # A table's sizes may be those from before its photographs were scaled.
  yield where, cells | {"file_name": [path], "image_id": ids, "width": [], "height": []}


def _is_name(value: Json) -> bool:
  is_text = isinstance(value, str) and bool(value.strip()) and "://" not in value
  return is_text or type(value) is int


def _digest(content: bytes) -> str:
  return packed_photos.digest_of_file(io.BytesIO(content))


def _parquet_rows(source: CaptionSource, issues: DataIssues) -> Iterator[rows.Row]:
  with containers.open_parquet(source.path) as file:
    schema, objects = file.schema_arrow, rows.Objects(source.naming, issues)
    column = _photo_column(source, schema)
    others = set(_photo_columns(schema)) - {column}
    wanted = [name for name in schema.names if name not in others]
    places = (
      (group, row, record)
      for group in range(file.num_row_groups)
      for row, record in enumerate(containers.rows_in(file, group, wanted))
    )
    for number, (group, row, record) in enumerate(places):
      where = f"{source.path}, row {number}"
      content, path = containers.photo_in(record.pop(column, None))
      if content:
        if isinstance(path, str) and posixpath.isabs(path := names.clean_path(path)):
          path = posixpath.basename(path)  # Its folders are those of its maker's disk.
        position = schema.names.index(column), group, row
        name = path if _is_name(path) else None
        photo = _Photo("parquet", position, _digest(content), name)
        yield from _packed_row(record, photo, where, objects)
      elif column and not path:
        issues.note(rows.NO_PHOTOGRAPH, where)
      else:
        record |= {source.naming.file_column or "file_name": path} if path else {}
        if cells := objects.cells(record, where):
          yield where, cells


def _photo_columns(schema: "pyarrow.Schema") -> list[str]:
  """Lists the columns of bytes, of Hugging Face's {bytes, path}, or of such lists."""
  from pyarrow import types

  def holds_bytes(kind: "pyarrow.DataType") -> bool:
    if types.is_list(kind) or types.is_large_list(kind):
      return holds_bytes(kind.value_type)
    if types.is_struct(kind):
      return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind) or kind == "binary_view"

  return [field.name for field in schema if holds_bytes(field.type)]


def _photo_column(source: CaptionSource, schema: "pyarrow.Schema") -> str | None:
  """Chooses the column of photographs, such as `image` and not `mask`, if any."""
  columns = _photo_columns(schema)
  chosen = source.naming.roles(tuple(schema.names)).get("file_name")
  if source.naming.file_column:
    if not chosen:
      raise source.naming.lacks("file_name", schema.names, str(source.path))
    return name if (name := schema.names[chosen[0]]) in columns else None
  named = [columns[i] for i in source.naming.roles(tuple(columns)).get("file_name", ())]
  named = named or [x for x in columns if names.has_suffix(f"photo.{x}")]  # as `jpg`
  if len(columns := named or columns) > 1:
    raise UserError(
      f"{source.path}: the photographs could be in any of the columns {some(columns)}. "
      "Name one with --config.data.file_column=NAME."
    )
  return next(iter(columns), None)


def _is_text(name: str) -> bool:
  return name.lower().endswith((*_TEXT_SUFFIXES, ".json"))


def _tar_rows(source: CaptionSource, issues: DataIssues) -> Iterator[rows.Row]:
  photos, texts = _tar_contents(source)
  # By WebDataset's rule, a sample's files share their name up to its first dot.
  by_key = {_key(stem): stem for stem in sorted(photos, key=len, reverse=True)}
  samples: dict[str, dict[str, bytes]] = {stem: {} for stem in photos}
  for name, content in texts.items():
    stem = posixpath.splitext(name)[0]
    if owner := stem if stem in photos else by_key.get(_key(name)):
      field = name.removeprefix(owner if owner == stem else _key(name))
      samples[owner][field[1:]] = content
    else:
      issues.note(rows.NO_PHOTOGRAPH, f"{source.path}, {name}")
  objects = rows.Objects(source.naming, issues)
  for stem, files in samples.items():
    where = f"{source.path}, {photos[stem].name}"
    if not files:
      issues.note("images without a caption: left out", where)
      continue
    with issues.record():
      record = _sample_record(files, source.naming, where)
      yield from _packed_row(record, photos[stem], where, objects)


def _key(name: str) -> str:
  folder, file = posixpath.split(name)
  return posixpath.join(folder, file.partition(".")[0])


def _tar_contents(source: CaptionSource) -> tuple[dict[str, _Photo], dict[str, bytes]]:
  """Returns a tar's photographs, by their names without suffix, and its text files."""
  photos, texts, numbers = dict[str, _Photo](), {}, itertools.count()
  with containers.open_tar(source.path) as tar:
    is_plain = not isinstance(tar.fileobj, gzip.GzipFile)
    for member in containers.members_of(tar):
      name, where = names.clean_path(member.name), f"{source.path}, {member.name}"
      if names.has_suffix(name):
        place = member.offset_data, member.size
        kind, position = ("tar", place) if is_plain else ("tgz", [next(numbers)])
        photo = _Photo(kind, position, _digest(_checked(tar, member, where)), name)
        if photos.setdefault(names.without_suffix(name), photo) is not photo:
          raise UserError(f"{where} is a second photograph of that name. Keep one.")
      elif _is_text(name):
        limits.check(member.size, limits.RECORD, where)
        texts[name] = containers.content_of(tar, member)
  return photos, texts


def _checked(tar: tarfile.TarFile, member: tarfile.TarInfo, where: str) -> bytes:
  limits.check(member.size, "bytes in a packed photograph", where)
  return containers.content_of(tar, member)


def _sample_record(files: dict[str, bytes], naming: Naming, where: str) -> Record:
  """Joins the keys of a sample's JSON, and the lines of each text by its extension."""
  record: Record = {}
  try:
    for field, content in files.items():
      if not field.lower().endswith("json"):
        record[field] = [*filter(str.strip, content.decode("utf-8-sig").splitlines())]
      elif isinstance(value := json.loads(content), dict):
        record = value | record
      else:
        record[field] = value
  except (ValueError, RecursionError) as error:
    why = f"{where}: its {fields.shown(field)} is not UTF-8 text, or not JSON: {error}."
    raise UserError(why) from error
  texts = [x for x in files if f".{x.lower()}".endswith(_TEXT_SUFFIXES)]
  main = min(texts, key=len, default="json" if "json" in record else None)
  if naming.caption_column or not main:
    return record
  # The text is the caption, so one in the JSON is not read a second time.
  captions = record.pop(main)
  others = {
    key: x for key, x in record.items() if "caption" not in naming.roles((key,))
  }
  return others | {"caption": captions}
