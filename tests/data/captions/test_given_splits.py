"""The owner's splits are followed, however they are given."""

import collections
import io
import pickle
import re

import layouts
import numpy as np
import openpyxl
import pytest
from layouts import coco, lines, table

from sgcap_jax import UserError, data, defaults
from sgcap_jax._pipeline.config import configs
from sgcap_jax.data._images import copies, photo_files
from sgcap_jax.data._io.names import split_of_word

TRAIN, VAL, TEST = ["a.png", "b.png", "c.png"], ["d.png", "e.png"], ["f.png"]
ALL = TRAIN + VAL + TEST
EXPECTED = dict(zip(ALL, ["train"] * 3 + ["val"] * 2 + ["test"], strict=True))
WHOLE = {"captions.csv": table(ALL)}


def each(pattern, make, words=("train", "val", "test")):
  parts = zip(words, (TRAIN, VAL, TEST), strict=True)
  return {pattern.format(word): make(names) for word, names in parts}


def rows(names):
  return [{"file_name": name, "text": "A dog"} for name in names]


def inside(*folders):
  parts = zip(folders, (TRAIN, VAL, TEST), strict=True)
  return [f"{folder}/{name}" for folder, names in parts for name in names]


def column(header, *words):
  word = dict(zip(("train", "val", "test"), words, strict=True))
  body = "".join(f"{name},A dog,{word[split]}\n" for name, split in EXPECTED.items())
  return {"captions.csv": f"file_name,caption,{header}\n{body}"}


def on_disk(*folders):
  return {name: number for number, name in enumerate(inside(*folders))}


LAYOUTS = {
  "column": column("Data Split", "Training set", "DEV", "holdout"),
  "a column of any name": column("phase", "train", "val", "test"),
  "folders that match": {"a.csv": table(inside("my_train", "my_val", "my_test"))},
  "tables in those": each("birds_{}/metadata.csv", table),
  "tables of each kind": {
    "birds_train.csv": table(TRAIN),
    "val.json": rows(VAL),
    "birds_test_2019.tsv": table(TEST),
  },
  "suffixes": WHOLE | each("data/splits/images.{}", "\n".join),
  "lists beside rows": {
    "a.json": {"data": rows(ALL), "type": "train", "splits": each("{}", list)}
  },
  "flags": column("is_valid,is_test", "False,False", "TRUE,0", "0,1"),
  "named folders": {"a.csv": table(inside("x/Train", "x/valid", "x/testing"))},
  "years": {"a.csv": table(inside("train2017", "val2017", "test_images"))},
  "folders on disk": WHOLE | on_disk("images/train", "images/dev", "images/test/train"),
  "lists": WHOLE | each("{}.txt", "\n".join),
  "glued lists": WHOLE
  | each("Splits/{}Images.txt", "\r\n".join, ("train", "dev", "test")),
  "a split inside a word": WHOLE
  | each("birds9k{}.txt", lambda x: "\n".join(name[0] for name in x))
  | {"birds9ktrainval.txt": "a\nd\n"},
  "a split before a word": WHOLE
  | each("{}birds.csv", table, ("TRAINING", "DEV", "TEST")),
  "lone lists of stems": WHOLE | {"my_val.txt": "d\ne", "birds_test.ids": "f"},
  "lists in any folder": WHOLE | each("protocol/v2/{}.txt", "\n".join),
  "lists in the splits' folders": WHOLE | each("{}/images.txt", "\n".join),
  "JSON lists of any name": WHOLE | each("birds_{}.json", lambda x: {"names": x}),
  "splits in a file of any name": WHOLE | {"folds.json": each("{}", list)},
  "splits in a table of any name": WHOLE
  | {
    "cameras.csv": "photo,make,year,use\n"
    + "".join(f"{name},Leica,1999,{split}\n" for name, split in EXPECTED.items())
  },
  "splits before names": WHOLE
  | {"use.dat": "".join(f"{split} {name}\n" for name, split in EXPECTED.items())},
  "lists on one line": WHOLE | each("{}.lst", ", ".join),
  "numbered lists": WHOLE
  | each("{}.txt", lambda x: "".join(f"{i} {name}\n" for i, name in enumerate(x))),
  "stems": WHOLE
  | each("ImageSets/Main/{}.txt", lambda x: "\n".join(name[0] for name in x))
  | {"ImageSets/Main/trainval.txt": "a\nd\n"},
  "labels": WHOLE | each("birds_{}.txt", lambda x: "".join(f"./x/{y} 7\n" for y in x)),
  "no train list": WHOLE | {"valid.txt": "d.png\ne.png", "my_test_list.txt": "f.png"},
  "lists with headers": WHOLE
  | each("{}.csv", lambda x: "n,image\n1," + "\n1,".join(x)),
  "JSON lists": WHOLE | each("{}_ids.json", list),
  "splits.json": WHOLE | {"splits.json": each("{}", list)},
  "splits by name": WHOLE | {"split.json": EXPECTED},
  "splits.csv": WHOLE
  | {"train_test_split.csv": "\n".join(map(",".join, EXPECTED.items()))},
  "a title": WHOLE
  | {"splits.csv": "Summer\nimage;set\n" + "\n".join(map(";".join, EXPECTED.items()))},
  "whole and parts": WHOLE | each("{}.csv", table),
  "test apart": {
    "captions.csv": table(TRAIN + VAL),
    "test.csv": table(TEST),
    "val.txt": "d\ne",
  },
  "tables": each("birds-{}.csv", table, ("training", "validation", "testing")),
  "shards": each("data/{}-00000-of-00001.jsonl", lambda x: lines(rows(x))),
  "imagefolder": each("data/{}/metadata.jsonl", lambda x: lines(rows(x))),
  "ids that start again": each("{}/_annotations.coco.json", coco),
  "COCO's names": each(
    "annotations/captions_{}2017.json", lambda x: coco(x, ord(x[0][0]))
  ),
  "COCO with a key": {
    "a.json": coco(ALL)
    | {
      "images": [dict(id=i, file_name=x, split=EXPECTED[x]) for i, x in enumerate(ALL)]
    }
  },
  "keys": {"a.json": each("{}", rows, ("Train", "validate", "test")) | {"version": 1}},
  "keys of mappings": {"a.json": each("{}", lambda x: dict.fromkeys(x, "A dog"))},
  "token column": {"a.token": "".join(f"{x}#0\tA dog\t{EXPECTED[x]}\n" for x in ALL)},
  "sidecars": on_disk("train", "val", "test")
  | {name.replace("png", "txt"): "A dog" for name in inside("train", "val", "test")},
}


def by_name(root, **settings):
  found = layouts.splits(root, **settings)
  return {name.rpartition("/")[2]: split for name, split in found.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_owners_splits(tmp_path, name, monkeypatch):
  monkeypatch.delattr(copies, "find")
  if name != "folders on disk":
    monkeypatch.delattr(photo_files, "search")
  assert by_name(layouts.write(tmp_path, LAYOUTS[name])) == EXPECTED


@pytest.mark.parametrize("name", ["train_station", "latest", "contest", "values", "1"])
def test_other_words_name_no_split(name):
  assert split_of_word(name) is None


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("latest.txt", "e.png\nf.png"),
    ("birdstest.txt", "e\nf"),
    ("kept back", "f.png"),
    ("notes/fold1.lst", "x/e.png 3\nx/f.png 7\nx/unknown.png 1"),
    ("results.txt", "e.png\nf.png"),
    ("unseen.csv", "Kept back\nimage;label\ne.png;1\nf.png;2"),
    ("unseen.json", ["e", "f"]),
    ("unseen.json", {"fold": 1, "names": ["e.png", "f.png"]}),
    ("unseen.jsonl", lines([{"image": "f.png"}])),
    ("unseen.txt", "['e.png', 'f.png']"),
    ("unseen.txt", "# Café\ne.png\nf.png".encode("cp1252")),
    ("folds.json", {"a": each("{}", list), "b": {"train": TEST, "test": VAL}}),
    ("use.yaml", "train:\n- a.png\n- b.png\ntest:\n- f.png"),
  ],
)
def test_a_list_that_tells_no_split_is_refused_by_name(tmp_path, name, content):
  photos = {photo: number for number, photo in enumerate(ALL)}
  with pytest.raises(UserError, match=re.escape(str(tmp_path / name))):
    by_name(layouts.write(tmp_path, WHOLE | photos | {name: content}))


def npy(values):
  np.save(file := io.BytesIO(), values)
  return file.getvalue()


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("test.npy", npy(TEST)),
    ("unseen.npy", npy(VAL)),
    ("unseen.npy", npy(np.array(VAL, "S"))),
    ("unseen.npy", npy(np.array(VAL, object))),
    ("annotations/birds_test_ids.npy", npy([70, 90])),
    ("splits.npy", npy(each("{}", list))),
    ("unseen.pkl", pickle.dumps(VAL)),
    ("unseen.p", pickle.dumps(VAL, protocol=0)),
    ("birds_test.pickle", pickle.dumps([4, 5])),
    ("folds.pkl", pickle.dumps({"train": [0, 1, 2], "test": [3, 4, 5]})),
    ("test.pkl", pickle.dumps(np.array(TEST))),
  ],
  ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_list_in_an_array_or_a_pickle_is_refused_by_name(tmp_path, name, content):
  layouts.write(tmp_path, {"a.json": coco(ALL), name: content})
  with pytest.raises(UserError, match=f"{name} may list the images of a split"):
    by_name(tmp_path)
  assert by_name(layouts.write(tmp_path, each("{}.txt", "\n".join))) == EXPECTED


def test_other_arrays_and_pickles_are_no_lists_and_none_is_run(tmp_path):
  files = {
    "a.json": coco(ALL),
    "train.npy": npy(np.ones((3, 4))),
    "test/0.npy": npy([0.5, 1.5]),
    "train_labels.npy": npy([0, 1, 1]),
    "sizes.npy": npy([3, 2, 1]),
    "words.pkl": pickle.dumps({"dog": 0, "train": 1, "cat": 2}),
    "training_history.pkl": pickle.dumps({"loss": [0.5], "epochs": 2}),
    "features.pkl": pickle.dumps(dict.fromkeys(ALL, 0.5)),
    "cut.pkl": pickle.dumps(VAL)[:5],
    "model.pkl": f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.",
  }
  assert len(by_name(layouts.write(tmp_path, files))) == len(ALL)
  assert not (tmp_path / "ran").exists()


def test_a_list_of_ids_is_refused_and_a_list_of_classes_is_not(tmp_path):
  files = {
    "a.json": coco(ALL),
    "classes.txt": "0 dog\n1 cat",
    "years.txt": "1999\n2004",
  }
  assert len(by_name(layouts.write(tmp_path, files))) == len(ALL)
  with pytest.raises(UserError, match=r"listed in \S*unseen\.txt, and nothing tells"):
    by_name(layouts.write(tmp_path, {"unseen.txt": "4 1\n5 0"}))


@pytest.mark.parametrize(
  "files",
  [
    WHOLE | {"index.txt": "\n".join(ALL)},
    WHOLE | {"cameras.csv": "photo,make,year\na.png,Leica,1999"},
    WHOLE
    | {"facts.csv": "a.png,man,on,train\nb.png,girl,in,test\n" + "c.png,x,y,z\n" * 3},
    WHOLE | {"README.md": "Birds\nStart with a.png today"},
    LAYOUTS["column"] | {"blurry.txt": "a.png\nf.png"},
    LAYOUTS["lists"] | {"old/test.txt": "a.png"},
  ],
)
def test_a_list_that_can_change_no_split_is_counted(tmp_path, files):
  importer = layouts.importer(layouts.write(tmp_path, files))
  assert len(importer.images) == len(ALL)
  assert layouts.counts(importer) == {
    "files that name images but give no split: not used": 1
  }


def test_lists_in_a_workbook(tmp_path):
  book = openpyxl.Workbook()
  for title, names in each("{}", list).items():
    sheet = book.create_sheet(title)
    for row in [("label", "image"), *((3, name) for name in names)]:
      sheet.append(row)
  book.save(layouts.write(tmp_path, WHOLE) / "plan.xlsx")
  assert by_name(tmp_path) == EXPECTED


def test_an_edit_of_a_list_of_any_name_is_seen(tmp_path):
  layouts.write(tmp_path, WHOLE | each("birds{}.txt", "\n".join))
  assert by_name(tmp_path) == EXPECTED
  layouts.write(tmp_path, {"birdsval.txt": "d.png", "birdstest.txt": "e.png\nf.png"})
  assert by_name(tmp_path) == EXPECTED | {"e.png": "test"}


def test_a_file_that_gives_no_split_is_no_input(tmp_path):
  names = [f"{number}.jpg" for number in range(12)]
  root = layouts.write(tmp_path / "data", {"captions.csv": layouts.table(names)})
  before = layouts.importer(root).captions.fingerprint
  layouts.write(root, {"run/lease.json": {"owner": ["a1b2"]}, "jobs.txt": "j17\nj18\n"})
  files = layouts.importer(root)
  assert files.caption_files.candidates and files.captions.fingerprint == before


def test_a_file_may_be_named_from_the_root(tmp_path):
  settings = {"data.root": str(tmp_path), "data.captions": "train/a.csv"}
  layouts.write(tmp_path, each("{}/a.csv", table))
  config = configs.override(defaults.captioning(), settings)
  assert config.data.captions == str(tmp_path / "train/a.csv")


def test_each_file_that_a_refusal_offers_can_be_named(tmp_path):
  layouts.write(
    tmp_path, each("{}/a.csv", table) | each("{}/b.jsonl", lambda x: lines(rows(x)))
  )
  with pytest.raises(UserError) as refusal:
    by_name(tmp_path)
  offered = re.search(r"any of (.*)\. Name one", str(refusal.value))[1].split(", ")
  assert [by_name(tmp_path, captions=file) for file in offered] == [EXPECTED] * 2


@pytest.mark.parametrize(
  "paths",
  [
    ("birds.csv", "birds (1).csv"),
    ("annotations/birds.csv", "data/birds.csv"),
    ("flickr30k_images/results.csv", "flickr30k_images/flickr30k_images/results.csv"),
  ],
)
@pytest.mark.parametrize("source", ["custom", "flickr"])
def test_a_copy_of_the_table_is_no_rival(tmp_path, paths, source):
  files = dict.fromkeys(paths, LAYOUTS["column"]["captions.csv"])
  assert by_name(layouts.write(tmp_path, files), source=source) == EXPECTED


def test_a_copy_of_the_whole_folder_is_no_rival(tmp_path):
  files = WHOLE | {f"shots/{name}": number for number, name in enumerate(ALL)}
  for top in ("birds", "birds/birds"):
    layouts.write(tmp_path / top, files)
  paths = [example.path for example in data.read_captions(tmp_path)]
  assert [path and path.name for path in paths] == ALL


def test_equal_tables_beside_their_own_photographs_are_both_read(tmp_path):
  photos = {"cats/0.png": 0, "dogs/0.png": 1, "hens/0.png": 2}
  tables = {name.replace("0.png", "a.csv"): table(["0.png"]) for name in photos}
  assert layouts.splits(layouts.write(tmp_path, photos | tables)).keys() == set(photos)


def test_a_folder_of_trains_is_no_split(tmp_path):
  names = [f"{kind}/{i}{kind}.png" for kind in ("bus", "train") for i in range(10)]
  found = layouts.splits(layouts.write(tmp_path, {"a.csv": table(names)}))
  assert collections.Counter(found.values()) == {"train": 16, "val": 2, "test": 2}


def test_each_splits_folder_may_use_the_same_names(tmp_path):
  files = {f"{x}/0.png": i for i, x in enumerate(("train", "val", "test"))}
  expected = {name: name.partition("/")[0] for name in files}
  for case, pattern in enumerate(("{}/metadata.csv", "{}.csv")):
    tables = {pattern.format(split): table(["0.png"]) for split in expected.values()}
    assert (
      layouts.splits(layouts.write(tmp_path / str(case), files | tables)) == expected
    )


def test_naming_the_training_file_chooses_its_set(tmp_path):
  other = each("de_{}.csv", lambda x: table(f"de {name}" for name in x))
  layouts.write(tmp_path, each("en_{}.csv", table) | other)
  with pytest.raises(UserError, match=r"any of .*de_train\.csv, .*en_train\.csv"):
    by_name(tmp_path)
  assert by_name(tmp_path, captions=str(tmp_path / "en_train.csv")) == EXPECTED


def test_photographs_that_are_all_named_after_their_splits(tmp_path):
  expected = {f"birds_{x}_{i}.png": x for i, x in enumerate(EXPECTED.values())}
  boxes = {"labels/test_0.txt": "0 0.5 0.5 0.25 0.25"}
  layouts.write(tmp_path, {"a.csv": table(expected)} | boxes)
  assert by_name(tmp_path) == expected


def test_a_named_file_is_not_mixed_with_other_captions(tmp_path):
  new = [f"new {i}.png" for i in range(3)]
  layouts.write(tmp_path, each("{}.csv", table) | {"new.csv": table(new)})
  assert list(by_name(tmp_path, captions=str(tmp_path / "new.csv"))) == new


def test_a_missing_split_comes_out_of_train_alone(tmp_path):
  files = {"train.csv": table(TRAIN), "val.csv": table(VAL), "test.csv": "image\nz.png"}
  found = by_name(layouts.write(tmp_path, files))
  assert sorted(found.pop(name) for name in TRAIN) == ["test", "train", "train"]
  assert found == dict.fromkeys(VAL, "val")


@pytest.mark.parametrize(
  ("files", "message"),
  [
    (
      WHOLE | {"train.txt": "a.png", "test.txt": "b.png\na.png"},
      r"Image a is in both .*test\.txt, line 2 and .*train\.txt, line 1",
    ),
    (
      LAYOUTS["column"] | {"test.txt": "a.png"},
      r"a\.png is train in .*line 2, but test in .*test\.txt, line 1",
    ),
    ({"train.csv": table(ALL), "test.csv": table(TEST)}, "Image f is listed twice"),
    (
      {"train.csv": table(VAL), "test.csv": table(TEST, "image,text,split", ",train")},
      "in a test file, and given as train",
    ),
    (WHOLE | {"val.txt": "a.png", "test.txt": ""}, r"test\.txt lists no images"),
    (
      {"a.json": {"train": [{"image": "z"}, *rows(TRAIN)], "test": rows(TEST)}},
      "train, entry 0 has no 'caption'",
    ),
    (WHOLE | {"test.txt": "17\n18"}, "lists 17, but no list names any"),
    (WHOLE | each("a_{}.txt", "\n".join) | each("b_{}.txt", "\n".join), "several sets"),
    (column("is_valid", "1", "1", "0"), "most rows are marked as valid"),
    (column("is_val,is_test", "0,0", "1,1", "0,1"), "line 5 is in both test and val"),
    (
      column("split", "0", "1", "2"),
      "line 2: 'split' is '0'. Write train, val or test",
    ),
    ({"a.json": {"old": rows(ALL), "new": rows(ALL)}}, "captions under each of"),
    (
      {"a.csv": table(["train/a.png", "test/b.png"], "image,text,group", ",x")},
      "in the group 'x', which is in train",
    ),
  ],
)
def test_what_is_ambiguous_or_contradictory_is_named(tmp_path, files, message):
  with pytest.raises(UserError, match=message):
    by_name(layouts.write(tmp_path, files))


KARPATHY = {
  f"karpathy_{split}_images.txt": f"val2014/COCO_val2014_{i:012d}.jpg {i}\n"
  for split, i in (("val", 0), ("test", 1))
}


@pytest.mark.parametrize("source", ["coco", "custom"])
def test_only_cocos_own_images_get_karpathys_splits(tmp_path, source):
  own = each("annotations/captions_{}2014.json", lambda x: coco(x, ord(x[0][0]) - 97))
  layouts.write(tmp_path / "own", own | KARPATHY)
  assert by_name(tmp_path / "own", source=source) == EXPECTED

  names = [f"COCO_{'val' if i < 3 else 'train'}2014_{i:012d}.jpg" for i in range(4)]
  files = {
    "annotations/captions_val2014.json": coco(names[:3]),
    "annotations/captions_train2014.json": coco(names[3:], 3),
  }
  found = by_name(layouts.write(tmp_path / "coco", files | KARPATHY), source=source)
  assert [found[name] for name in names] == ["val", "test", "train", "train"]


def test_moving_a_photograph_to_another_splits_folder_is_seen(tmp_path):
  layouts.write(tmp_path, WHOLE | on_disk("train", "val", "test"))
  assert by_name(tmp_path) == EXPECTED
  (tmp_path / "train/a.png").rename(tmp_path / "test/a.png")
  (tmp_path / "val/d.png").unlink()
  assert by_name(tmp_path) == EXPECTED | {"a.png": "test", "d.png": "train"}
