"""Writes a data set from a mapping of paths to contents, and imports its captions."""

import json

from PIL import Image

from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare.importing import Importer


def write(root, files):
  """Text and bytes as they are, a number as a photograph, and the rest as JSON."""
  for name, content in files.items():
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, int):
      Image.new("RGB", (8, 8), (content % 256, content // 256, 0)).save(path)
      continue
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
  return root


def importer(root, graphs=None, **data):
  """Its prepared data are beside the root."""
  data = {"source": "custom", "root": str(root), "dir": f"{root}.prepared"} | data
  return Importer(
    Sources.of(configs.from_values({"data": data, "graphs": graphs or {}}))
  )


def splits(root, **data):
  return {x["file_name"]: x["split"] for x in importer(root, **data).images.values()}


def counts(files):
  return {what: kind["count"] for what, kind in files.captions.issues.handled.items()}


def table(names, header="file_name,caption", rest=""):
  return "".join([header, "\n", *(f"{name},A dog{rest}\n" for name in names)])


def coco(names, start=0):
  numbered = list(enumerate(names, start))
  return {
    "images": [{"id": i, "file_name": name} for i, name in numbered],
    "annotations": [{"image_id": i, "caption": "A dog"} for i, _ in numbered],
  }


def lines(rows):
  return "".join(json.dumps(row) + "\n" for row in rows)
