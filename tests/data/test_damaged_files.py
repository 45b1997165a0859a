"""Whatever is done to a file, its reader gives sound records or a `UserError`."""

import contextlib
import json
import random

import numpy as np
import pytest
import runs
import writers
from etils.epath import Path

from sgcap_jax import UserError
from sgcap_jax.data import _regions
from sgcap_jax.data._captions import caption_files, captions
from sgcap_jax.data._graphs import graph_files
from sgcap_jax.data._images import joining
from sgcap_jax.data._io import limits, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.tokenizers import UnicodeTokenizer

IMAGES = writers.invent(0)
ODD = [
  None,
  True,
  -1,
  0,
  0.5,
  10**400,
  float("nan"),
  "",
  "x",
  "\ud800",
  [],
  {},
  [[]],
  [1],
]
ODD += [{"a": 1}, [None] * 4, "9" * 5000]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def with_odd_value(value, rng):
  if not value or not isinstance(value, list | dict) or rng.random() < 0.1:
    return rng.choice(ODD)
  key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
  if rng.random() < 0.1:
    del value[key]
  else:
    value[key] = with_odd_value(value[key], rng)
  return value


def damaged(path, data, rng):
  if path.suffix == ".json" and rng.random() < 0.8:
    return json.dumps(with_odd_value(json.loads(data), rng)).encode()
  if path.suffix == ".jsonl" and rng.random() < 0.8:
    values = (with_odd_value(json.loads(line), rng) for line in data.splitlines())
    return "\n".join(map(json.dumps, values)).encode()
  at, mark = rng.randrange(len(data)), rng.choice([*b'",\t\n\0-9[', rng.randrange(256)])
  rest = rng.choice([b"", data[at:], data[at + 1 :], data[at + 1 :], data[at + 9 :]])
  return data[:at] + bytes([mark]) + rest


def fuzz(folder, read, rounds=300):
  """Some damage must be refused, or a reader that read nothing would pass."""
  rng, refused = random.Random(0), 0
  files = sorted(path for path in folder.rglob("*") if path.is_file())
  for _ in range(rounds):
    data = (path := rng.choice(files)).read_bytes()
    path.write_bytes(damaged(path, data, rng))
    with contextlib.suppress(UserError):
      read(DataIssues(skips=True))
    try:
      read(DataIssues(skips=False))
    except UserError as error:
      refused += 1
      assert len(str(error)) < 2000
    path.write_bytes(data)
  assert refused > rounds / 5


def check_boxes(boxes):
  assert ((boxes >= 0) & (boxes <= 1)).all() and (boxes[:, :2] <= boxes[:, 2:]).all()


@pytest.mark.parametrize("write", writers.GRAPHS)
def test_graphs(tmp_path, write):
  place = Path(write(tmp_path, IMAGES))
  sizes = {f"/somewhere/else/{x['name']}": [*x["size"].values()] for x in IMAGES}

  def read(issues):
    found = graph_files.read(graph_files.find(place), issues, lambda x, _: sizes.get(x))
    for graph in filter(None, (image.graph for image in found.images)):
      check_boxes(graph.boxes)
      assert len(graph.boxes) == len(graph.labels) == len(graph.object_scores)
      assert set(graph.pairs.ravel()) <= set(range(len(graph.labels)))
      assert all(name.encode() for name in graph.labels + graph.predicates)

  fuzz(tmp_path, read)


@pytest.mark.parametrize("write", writers.REGIONS)
def test_regions(tmp_path, write):
  place = Path(write(tmp_path, IMAGES))
  sizes = {str(x["id"]): [*x["size"].values()] for x in IMAGES}
  join = joining.Join({i: dict(file_name=i, coco_id=i, imgid="") for i in sizes})

  def read(issues):
    files = _regions.find(place)
    found = _regions.survey(files, join, sizes, sizes, issues)
    for image_id, at in found["places"].items():
      record = _regions.record(files, at, image_id, sizes)
      check_boxes(record["boxes"])
      assert record["features"].shape == (len(record["boxes"]), found["width"])
      assert np.isfinite(record["features"]).all()

  fuzz(tmp_path, read)


def karpathy(folder, images):
  shared = dict(split="train", filepath="val2014", sentences=[{"raw": "A dog."}])
  entries = [dict(cocoid=x["id"], filename=x["name"], **shared) for x in images]
  runs.write(folder / "dataset_coco.json", {"images": entries})


def flickr(folder, images):
  lines = (f"{x['id']}_a.jpg#0\tA dog .\n" for x in images)
  (folder / "Flickr8k.token.txt").write_text("".join(lines))
  for x, word in zip(images, ("train", "dev", "test"), strict=True):
    (folder / f"Flickr_8k.{word}Images.txt").write_text(f"{x['id']}_a.jpg\n")


def own_lines(folder, images):
  shared = dict(captions=["A dog."], split="val", group=1, triples=[["a", "on", "b"]])
  rows = (json.dumps(dict(image=x["name"], **x["size"], **shared)) for x in images)
  (folder / "captions.jsonl").write_text("\n".join(rows))


@pytest.mark.parametrize(
  "write", [writers.coco, karpathy, flickr, writers.triples, own_lines]
)
def test_captions(tmp_path, write):
  write(tmp_path, IMAGES)

  def read(issues):
    files = caption_files.find(Path(tmp_path), None, "custom")
    split = dict(split_seed=0, val_fraction=0.1, test_fraction=0.1)
    for image_id, record in captions.read(
      files, issues, tokenizer=UnicodeTokenizer(), **split
    ).items():
      assert record["split"] in ("train", "val", "test") and all(record["tokens"])
      assert "".join([image_id, record["file_name"], *record["captions"]]).encode()

  fuzz(tmp_path, read)


@pytest.mark.parametrize("seed", range(10))
def test_streamed_json_is_what_the_library_reads_whole(tmp_path, monkeypatch, seed):
  rng, path = random.Random(seed), Path(tmp_path / "a.json")
  monkeypatch.setattr(streams, "_CHUNK", rng.randint(2, 30))
  values = [rng.choice([1234.5e-9, 'a"],\\é', {"b": [1, {}]}, None]) for _ in range(9)]
  for content in values, {f"k:{i}": value for i, value in enumerate(values)}:
    text = json.dumps(content, indent=rng.choice([None, 1]), ensure_ascii=False)
    path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    expected = dict(enumerate(content)) if content is values else content
    assert dict(streams.json_items(path)) == expected
    for broken in (*(text[:end] for end in range(len(text))), text + "1"):
      path.write_text(broken)
      with pytest.raises(UserError, match=r"a\.json, entry"):
        list(streams.json_items(path))


def test_an_endless_or_bottomless_record_is_refused(tmp_path, monkeypatch):
  (path := Path(tmp_path / "a.json")).write_text("[" * 100_000)
  with pytest.raises(UserError, match="nested too deeply"):
    list(streams.json_items(path))
  monkeypatch.setitem(limits._MOST, "characters in a record", 100)
  monkeypatch.setattr(streams, "_CHUNK", 30)
  path.write_text(json.dumps(["a" * 200]))
  with pytest.raises(UserError, match="over 100 characters"):
    list(streams.json_items(path))
  with pytest.raises(UserError, match=r"line 1: .*the limit is 100"):
    list(streams.lines(path))
