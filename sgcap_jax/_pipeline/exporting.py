"""Writes prepared graphs out, in our own format."""

from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data import digests
from sgcap_jax._data.formats import graph_lines
from sgcap_jax._data.records import Graph
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.prepare import Prepared


def export_graphs(prepared: Prepared, path: Path) -> None:
  """Those of the prepared images, as stored. It never writes over another file."""
  ids = [example.image_id for split in prepared.splits.values() for example in split]
  records = prepared.stores["graphs"].read(ids)
  with _files.replacing(path) as scratch:
    with scratch.open("w") as file:
      file.writelines(graph_lines.lines((i, Graph(**x)) for i, x in records.items()))
    if path.exists() and len(set(digests.of_files([path, Path(scratch)], None))) > 1:
      raise UserError(f"{path} holds something else. Delete it, or name another file.")
