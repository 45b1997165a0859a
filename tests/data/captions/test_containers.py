"""Photographs and captions inside Parquet files and tars, and conversations."""

import collections
import io
import json
import tarfile

import numpy as np
import own_photos
import pyarrow
import pyarrow.parquet
import pytest
import runs
from etils.epath import Path
from PIL import Image

from sgcap_jax import UserError, data, experiment
from sgcap_jax.data._io import containers, packed_photos


def png(number):
  pixels = np.random.default_rng(number).integers(0, 256, (12, 12, 3), np.uint8)
  Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
  return file.getvalue()


def text(number):
  return f"Speckles of kind {number}."


def parquet(path, rows, **options):
  path.parent.mkdir(parents=True, exist_ok=True)
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path, **options)


def tar(path, members):
  path.parent.mkdir(parents=True, exist_ok=True)
  with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
    for name, content in members:
      content = content.encode() if isinstance(content, str) else content
      (member := tarfile.TarInfo(name)).size = len(content)
      archive.addfile(member, io.BytesIO(content))


def read(root, **options):
  """Each photograph's split and captions, by its bytes."""
  examples = data.read_captions(root, **options)
  assert len({x.image_id for x in examples}) == len(examples)
  photos = (packed_photos.open_binary(Path(x.path)).read() for x in examples)
  return {x: (e.split, e.captions) for x, e in zip(photos, examples, strict=True)}


def expected(splits):
  return {png(n): (split, [text(n)]) for split, part in splits.items() for n in part}


ROWS = {
  "nameless": lambda n: dict(image=dict(bytes=png(n), path=None), text=text(n)),
  "one name": lambda n: dict(image=dict(bytes=png(n), path="a.png"), caption=[text(n)]),
  "outside": lambda n: dict(
    image=dict(bytes=png(n), path=f"../../{n}.png"), text=text(n)
  ),
  "bytes": lambda n: dict(
    jpg=png(n), caption=text(n), url="https://x.invalid", width=None
  ),
  "a mask": lambda n: dict(mask=png(99), image=png(n), image_id=n, text=text(n)),
  "chat": lambda n: dict(
    images=[dict(bytes=png(n), path=None)],
    texts=[dict(user="Tell.", assistant=text(n))],
  ),
}
NAMES = {
  "hub": "data/{split}-{number:05d}-of-00002.parquet",
  "hashed": "data/{split}-{number:05d}-of-00002-{number}9e3d1f0a{number}bc.parquet",
  "spark": "{split}/{number}fa2b3cd-1a2b-4c{number}d-aaaa-0123456789ab.parquet",
  "converted": "default/{split}/{number:04d}.parquet",
}


@pytest.mark.parametrize(
  "row, name", [*((x, "hub") for x in ROWS), *(("nameless", x) for x in [*NAMES][1:])]
)
def test_parquet_shards_give_their_photographs_and_splits(tmp_path, row, name):
  splits = dict(train=range(10), validation=range(10, 14), test=range(14, 18))
  for split, part in splits.items():
    for number in range(2):
      path = tmp_path / NAMES[name].format(split=split, number=number)
      parquet(path, map(ROWS[row], part[number::2]), row_group_size=2)
  splits["val"] = splits.pop("validation")
  assert read(tmp_path) == expected(splits)


def test_a_photograph_that_is_repeated_for_each_caption_is_one_image(tmp_path):
  rows = [dict(image=png(n // 3), caption=text(n)) for n in range(9)]
  rows.append(dict(image=None, caption="Its download failed."))
  parquet(tmp_path / "0.parquet", rows[:4])
  parquet(tmp_path / "1.parquet", rows[4:])
  captions = {png(n): ("train", [text(3 * n + i) for i in range(3)]) for n in range(3)}
  assert read(tmp_path) == captions


def test_a_parquet_table_may_name_files(tmp_path):
  for n in range(3):
    (tmp_path / f"{n}.png").write_bytes(png(n))
  rows = (dict(file_name=f"{n}.png", text=text(n)) for n in range(3))
  parquet(tmp_path / "metadata.parquet", rows)
  assert read(tmp_path) == expected(dict(train=range(3)))


SAMPLES = {
  "text": lambda n: [(f"{n}.png", png(n)), (f"{n}.txt", f"\ufeff{text(n)}\r\n")],
  "json": lambda n: [
    (f"./{n}.json", json.dumps({"text": text(n)})),
    (f"./{n}.PNG", png(n)),
  ],
  "both": lambda n: [
    (f"{n}.png", png(n)),
    (f"._{n}.png", "An Apple's extra file."),
    (f"{n}.json", json.dumps({"caption": "Unedited.", "url": "https://x.invalid"})),
    (f"{n}.txt", text(n)),
  ],
  "a mask": lambda n: [
    (f"a/{n}.mask.png", png(99)),
    (f"a/{n}.png", png(n)),
    (f"a/{n}.caption.txt", text(n)),
  ],
  "dots": lambda n: [(f"v1.{n}.png", png(n)), (f"v1.{n}.txt", text(n))],
}


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_tars_give_their_photographs(tmp_path, sample, suffix):
  for shard in range(2):
    members = [x for n in range(4 * shard, 4 * shard + 4) for x in SAMPLES[sample](n)]
    tar(tmp_path / f"{shard:05d}.{suffix}", members[::2] + members[1::2])
    failed = dict(caption="Its download failed.", url="https://x.invalid/a.jpg")
    parquet(tmp_path / f"{shard:05d}.parquet", [failed])
    runs.write(tmp_path / f"{shard:05d}_stats.json", {"count": 5})
  assert read(tmp_path) == expected(dict(train=range(8)))


def test_tars_may_each_number_their_samples_from_zero(tmp_path):
  splits = dict(train=range(3), test=range(3, 6))
  for split, part in splits.items():
    pairs = (((f"{n % 3}.png", png(n)), (f"{n % 3}.txt", text(n))) for n in part)
    tar(tmp_path / f"birds-{split}-000000.tar", [x for pair in pairs for x in pair])
  assert read(tmp_path) == expected(splits)


@pytest.mark.parametrize("kept", [700, 2048, 2148])
def test_a_container_that_is_cut_short_is_refused_by_name(tmp_path, kept):
  tar(tmp_path / "a/0.tar", [x for n in range(3) for x in SAMPLES["text"](n)])
  tar(tmp_path / "a/1.tar", [x for n in range(3, 6) for x in SAMPLES["text"](n)])
  parquet(tmp_path / "b/0.parquet", map(ROWS["nameless"], range(6)))
  for file in (tmp_path / "a/1.tar", tmp_path / "b/0.parquet"):
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{file.name} is cut short"):
      data.read_captions(file.parent)


def test_two_data_sets_of_shards_are_not_mixed(tmp_path):
  for language, first in dict(en=0, de=4).items():
    for n, split in enumerate(("train", "test"), first):
      parquet(tmp_path / f"{language}/{split}-0.parquet", [ROWS["nameless"](n)])
  with pytest.raises(UserError, match=r"could be in any of .*de/.*en/"):
    data.read_captions(tmp_path)


def test_the_shards_of_a_further_split_are_left_out(tmp_path):
  for n, split in enumerate(("train", "test", "extra_test")):
    parquet(tmp_path / f"{split}-0.parquet", [ROWS["nameless"](n)])
  assert read(tmp_path) == expected(dict(train=[0], test=[1]))


def test_unrelated_containers_do_not_hide_a_plain_table(tmp_path):
  (tmp_path / "0.png").write_bytes(png(0))
  (tmp_path / "results.csv").write_text(f"file_name,caption\n0.png,{text(0)}\n")
  (tmp_path / "backup.tar").write_text("Its download failed.")
  parquet(tmp_path / "vectors.parquet", [dict(vector=[0.5])])
  assert read(tmp_path) == expected(dict(train=[0]))


def test_a_cursor_gives_any_order_and_reads_once_in_a_rough_order():
  starts = []

  def stream():
    starts.append(1)
    yield from (b"%d" % n for n in range(500))

  rng, cursor = np.random.default_rng(0), containers._Cursor(stream)
  for n in np.argsort(np.arange(500) + rng.uniform(0, 40, 500)).tolist():
    assert cursor.photo(n) == b"%d" % n
  assert len(starts) == 1
  assert all(cursor.photo(n) == b"%d" % n for n in rng.integers(500, size=50).tolist())
  assert cursor.photo(500) == b""


def test_a_run_gets_the_features_of_loose_files_in_a_few_passes(tmp_path, monkeypatch):
  order = np.random.default_rng(0).permutation(200).tolist()
  rows = [dict(image=dict(bytes=png(n), path=f"p{n}.png"), text=text(n)) for n in order]
  parquet(tmp_path / "packed/all.parquet", rows)
  (loose := tmp_path / "loose").mkdir()
  for n in order:
    (loose / f"p{n}.png").write_bytes(png(n))
    (loose / f"p{n}.txt").write_text(text(n))
  passes, rows_in = [], containers.rows_in
  monkeypatch.setattr(containers, "rows_in", lambda *x: passes.append(1) or rows_in(*x))

  def prepared(root):
    settings = own_photos.CHEAP | {"data.root": root}
    batches = experiment.prepare("configs/custom.py", settings).dataset("train")
    features = batches.load(np.arange(len(batches))).regions.features
    return [(x.image_id, x.captions) for x in batches.examples], features

  (examples, features), (same, theirs) = map(prepared, (tmp_path / "packed", loose))
  assert examples == same and len(passes) <= 8
  np.testing.assert_array_equal(features, theirs)


def chat(style, name, answer):
  asked = "Describe it.\n<image>"
  if style == "llava":
    turns = [("human", asked), ("gpt", answer), ("human", "How many?"), ("gpt", "Two.")]
    turns = [{"from": speaker, "value": value} for speaker, value in turns]
    return {"id": "x", "conversations": turns} | ({"image": name} if name else {})
  parts = [{"type": "image", "image": name}] if style == "inside" and name else []
  turns = [("system", "Be brief."), ("user", [*parts, {"type": "text", "text": asked}])]
  turns.append(("assistant", [{"type": "text", "text": answer}]))
  messages = [{"role": role, "content": content} for role, content in turns]
  return {"messages": messages} | (
    {"images": [name] * bool(name)} if style == "list" else {}
  )


@pytest.mark.parametrize("file", ["chat.json", "chat.jsonl"])
@pytest.mark.parametrize("style", ["llava", "list", "inside"])
def test_a_conversations_caption_is_the_assistants_first_turn(tmp_path, style, file):
  for n in range(3):
    (tmp_path / f"{n}.png").write_bytes(png(n))
  rows = [
    chat(style, None, "Text alone."),
    *(chat(style, f"{n}.png", text(n)) for n in range(3)),
  ]
  lines = [rows] if file == "chat.json" else rows
  (tmp_path / file).write_text("\n".join(map(json.dumps, lines)))
  assert read(tmp_path) == expected(dict(train=range(3)))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_columns_of_any_name_are_listed_and_chosen(tmp_path, kind):
  for split, n in dict(train=0, test=1).items():
    (tmp_path / f"{n}.png").write_bytes(png(n))
    row, file = dict(Bild=f"{n}.png", Satz=text(n)), tmp_path / f"{split}.{kind}"
    if kind == "parquet":
      parquet(file, [row])
    else:
      table = f"Bild,Satz\n{n}.png,{text(n)}\n"
      file.write_text(table if kind == "csv" else json.dumps(row))
  with pytest.raises(UserError, match=r"'Bild', 'Satz'.*file_column=.*caption_column="):
    data.read_captions(tmp_path)
  with pytest.raises(UserError, match="Sats"):
    data.read_captions(tmp_path, file_column="Bild", caption_column="Sats")
  chosen = read(tmp_path, file_column="bild", caption_column="Satz")
  assert chosen == expected(dict(train=[0], test=[1]))


def test_another_choice_of_column_prepares_other_captions(tmp_path):
  rows = (dict(image=png(n), text=text(n), kurz="Flecken.") for n in range(12))
  parquet(tmp_path / "all.parquet", rows)
  settings = own_photos.CHEAP | {"data.root": tmp_path}
  for column, start in ((None, "Speckles"), ("kurz", "Flecken")):
    chosen = settings | {"data.caption_column": column}
    examples = experiment.prepare("configs/custom.py", chosen).dataset("train").examples
    assert all(x.captions[0].startswith(start) for x in examples)


def test_a_title_is_a_caption_only_in_open_clips_table(tmp_path):
  (tmp_path / "0.png").write_bytes(png(0))
  (tmp_path / "table.csv").write_text(f"filepath\ttitle\n0.png\t{text(0)}\n")
  assert read(tmp_path) == expected(dict(train=[0]))
  (tmp_path / "table.csv").write_text("file,title\n0.png,Untitled 7\n")
  (tmp_path / "0.txt").write_text(text(0))
  assert read(tmp_path) == expected(dict(train=[0]))


def test_a_further_held_out_split_is_never_trained_on(tmp_path):
  splits = ["train", "train", "test", "extra_dev", "extra_test"]
  rows = (dict(image=f"{n}.png", text=text(n), split=x) for n, x in enumerate(splits))
  (tmp_path / "all.jsonlines").write_text("\n".join(map(json.dumps, rows)))
  read_splits = collections.Counter(x.split for x in data.read_captions(tmp_path))
  assert read_splits == dict(train=2, val=1, test=1)


@pytest.mark.parametrize("header", ["", "caption\turl\n"])
def test_web_addresses_must_be_downloaded_first(sgcap, tmp_path, header):
  rows = (f"A dog, number {n} .\thttps://x.invalid/get?id={n}\n" for n in range(12))
  (tmp_path / "dogs.tsv").write_text(header + "".join(rows))
  flags = runs.flags(own_photos.CHEAP | {"data.root": tmp_path})
  assert "downloaded first" in sgcap(
    "prepare", "--config=custom.py", *flags, fails=True
  )


def test_graphs_in_another_format_are_pointed_to_json_lines(tmp_path):
  panoptic = {
    "data": [{"file_name": "0.png", "relations": [[0, 1, 0]]}],
    "thing_classes": ["dog"],
  }
  runs.write(tmp_path / "a/scenes.json", panoptic)
  runs.write(tmp_path / "b/names.json", {})
  (tmp_path / "b/pairs.csv").write_text(
    "ImageID,LabelName1,RelationshipLabel\n0,/m/1,on\n"
  )
  for file in (tmp_path / "a/scenes.json", tmp_path / "b/pairs.csv"):
    for reader, place in ((data.read_graphs, file), (data.read_captions, file.parent)):
      with pytest.raises(UserError, match="our JSON Lines"):
        reader(place)
