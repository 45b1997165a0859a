"""Times `sgcap prepare` on generated files of real sizes, and its peak memory.

  python tools/benchmark_import.py FOLDER [--tsv_gb=5] [--graph_images=108077]
    [--packed_photos=10000]

Each is also run at a tenth, and with three images, which shows the cost of starting.
FOLDER needs twice the TSV's size free, and is left as it was.
"""

import argparse
import base64
import concurrent.futures
import io
import json
import os
import random
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import config_flags
import numpy as np
import pyarrow.parquet
from PIL import Image

_ROW_BYTES = 394_000  # 36 boxes of 2,048 features, in base64
_OBJECTS, _RELATIONS = 23.3, 21.4  # of a mean image in Visual Genome 1.4
_SIZE = {"width": 640, "height": 480}
_TINY_GRID = {
  "regions.source": "grid",
  "regions.backbone": "tiny",
  "regions.image_size": 32,
}
Settings = dict[str, object]


def write_list(path: Path, entries: Iterable[Any]) -> None:
  with path.open("w") as file:
    for position, entry in enumerate(entries):
      file.write((", " if position else "[") + json.dumps(entry))
    file.write("]")


def write_captions(root: Path, count: int) -> None:
  """One for each image, and for all of them, so that every record is kept."""
  images = [{"id": i, "file_name": f"{i}.jpg"} for i in range(count)]
  texts = [{"image_id": i, "caption": "A man on a horse."} for i in range(count)]
  content = json.dumps({"images": images, "annotations": texts})
  (root / "captions_train2014.json").write_text(content)


def write_tsv(root: Path, count: int) -> Settings:
  write_captions(root, count)
  rng = np.random.default_rng(0)
  boxes = np.sort(480 * rng.random((36, 4), "f4"))
  with (root / "features.tsv").open("wb") as file:
    for image_id in rng.permutation(count):
      features = rng.standard_normal((36, 2048), "f4").clip(0)
      corners, values = (base64.b64encode(x.tobytes()) for x in (boxes, features))
      file.write(b"%d\t640\t480\t36\t%b\t%b\r\n" % (image_id, corners, values))
  return {"regions.source": "files"}


def write_genome(root: Path, count: int) -> Settings:
  def objects(image_id: int) -> list[dict[str, Any]]:
    rng = random.Random(image_id)
    return [
      {key: rng.randrange(240) for key in "xywh"}
      | {"object_id": 100 * image_id + i, "names": [f"thing {rng.randrange(80_000)}"]}
      | {"synsets": ["thing.n.01"], "merged_object_ids": []}
      for i in range(int(_OBJECTS + rng.random()))
    ]

  def relationships(image_id: int) -> list[dict[str, Any]]:
    rng, ends = random.Random(-image_id), objects(image_id)
    return [
      dict(zip(("subject", "object"), rng.sample(ends, 2), strict=True))
      | {"predicate": f"ON {rng.randrange(40_000)}", "synsets": ["along.r.01"]}
      | {"relationship_id": 100 * image_id + i}
      for i in range(int(_RELATIONS + rng.random()))
    ]

  write_captions(root, count)
  ids = range(count)
  write_list(root / "image_data.json", (dict(id=i, coco_id=i, **_SIZE) for i in ids))
  for part in (objects, relationships):
    name = part.__name__
    write_list(root / f"{name}.json", ({"image_id": i, name: part(i)} for i in ids))
  return {"graphs.source": "files"}


def photographs(count: int) -> Iterator[tuple[str, bytes]]:
  """Yields different JPEGs of about 50 kB, with names in no order."""
  rng = np.random.default_rng(0)
  grain = rng.integers(0, 64, (320, 320, 3), np.uint8)
  for number in rng.permutation(count):
    blobs = Image.fromarray(rng.integers(0, 192, (8, 8, 3), np.uint8)).resize(
      (320, 320)
    )
    Image.fromarray(np.asarray(blobs) + grain).save(
      file := io.BytesIO(), "JPEG", quality=90
    )
    yield f"photo{number}", file.getvalue()


def write_parquet(root: Path, count: int) -> Settings:
  """Writes one file with one row group, which is the hardest to read a part of."""
  rows = [
    {"image": {"bytes": content, "path": f"{name}.jpg"}, "text": "A man on a horse."}
    for name, content in photographs(count)
  ]
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "all.parquet")
  return {**_TINY_GRID}


def write_tar(root: Path, count: int) -> Settings:
  with tarfile.open(root / "00000.tar", "w") as tar:
    for name, photo in photographs(count):
      for suffix, content in (("jpg", photo), ("txt", b"A man on a horse.")):
        member = tarfile.TarInfo(f"{name}.{suffix}")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
  return {**_TINY_GRID}


def run_sgcap(
  flags: list[str], settings: Settings, module: str = "sgcap_jax.main"
) -> tuple[float, float]:
  """Runs a command with `configs/coco.py`. Returns its seconds and its peak MB."""
  command = [sys.executable, "-m", module, "--config=coco.py"]
  command += [*config_flags.of(settings), *flags]
  began = time.perf_counter()
  paths = os.pathsep.join(map(str, Path(__file__).resolve().parents[:2]))
  environment = os.environ | {"PYTHONPATH": paths}
  child = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
  _, status, usage = os.wait4(child.pid, 0)
  if status:
    sys.exit(f"This failed: {shlex.join(command)}")
  peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
  return time.perf_counter() - began, peak


def measure(folder: Path, write: Callable[[Path, int], Settings], count: int) -> None:
  with tempfile.TemporaryDirectory(dir=folder) as name:
    # A child's peak memory starts from its parent's, so another process writes.
    with concurrent.futures.ProcessPoolExecutor(1) as writer:
      own = writer.submit(write, root := Path(name), count).result()
    megabytes = sum(path.stat().st_size for path in root.iterdir()) / 1e6
    os.sync()
    settings = {"regions.source": "none", "graphs.source": "none", **own}
    settings |= {"data.root": name, "data.dir": f"{name}/out"}
    seconds, peak = run_sgcap(["prepare"], settings)
  print(
    f"{write.__name__.removeprefix('write_')}: {count:,} images, "
    f"{megabytes:,.0f} MB in {seconds:.1f} s "
    f"({megabytes / seconds:.0f} MB/s), at most {peak:,.0f} MB of memory",
    flush=True,
  )


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("folder", type=Path)
  parser.add_argument("--tsv_gb", type=float, default=5, help="0 leaves it out")
  parser.add_argument("--graph_images", type=int, default=108_077, help="the same")
  parser.add_argument("--packed_photos", type=int, default=10_000, help="the same")
  arguments = parser.parse_args()
  rows = round(arguments.tsv_gb * 1e9 / _ROW_BYTES)
  counts = {write_tsv: rows, write_genome: arguments.graph_images}
  counts |= dict.fromkeys((write_parquet, write_tar), arguments.packed_photos)
  for write, count in counts.items():
    for part in (3, max(3, count // 10), count) if count else ():
      measure(arguments.folder.resolve(), write, part)


if __name__ == "__main__":
  main()
