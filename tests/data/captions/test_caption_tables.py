"""A user's own photographs and table, and Flickr's files."""

import collections
import csv
import json
import random
import unicodedata

import pytest
import runs
import writers
from etils.epath import Path
from PIL import Image

from sgcap_jax import UserError
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax.data._captions import caption_files, captions
from sgcap_jax.data._captions.formats import triples
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.tokenizers import UnicodeTokenizer

CLEAN = """\
file_name,caption,split
my dog.jpg,"A dog, running.",train
my dog.jpg,"It says ""woof"" twice",train
café.jpg,Un café très noir,val
007.png,कुत्ता दौड़ रहा है,test
"""
EXPECTED = {
  "7": ("test", ["कुत्ता दौड़ रहा है"]),
  "café": ("val", ["un café très noir"]),
  "my dog": ("train", ["a dog running", "it says woof twice"]),
}
ROWS = [*csv.DictReader(CLEAN.splitlines())]


def read(root, text=None, name="my captions.csv", issues=None, source="custom"):
  if text is not None:
    (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
  files = caption_files.find(Path(root), None, source)
  split = dict(split_seed=0, val_fraction=0.1, test_fraction=0.1)
  return captions.read(
    files, issues or DataIssues(skips=False), tokenizer=UnicodeTokenizer(), **split
  )


def gist(records):
  return {i: (x["split"], x["tokens"]) for i, x in records.items()}


def joined(mark, keys=("file_name", "caption", "split")):
  return "".join(
    mark.join(row[k] for k in keys) + "\n" for row in [{k: k for k in keys}, *ROWS]
  )


@pytest.mark.parametrize(
  "text",
  [
    CLEAN,
    "\ufeff" + CLEAN.replace("\n", "\r\n"),
    CLEAN.replace("\n", "\r").rstrip(),
    joined("\t").encode("utf-16"),
    ("\ufeff" + CLEAN).encode("utf-16-be"),
    "sep=;\n" + joined(";"),
    joined("\t", ("split", "caption", "file_name")).replace("It says", '"It" says'),
    joined("| "),
    CLEAN.replace("file_name,caption,split", " Image Name , CAPTION,Split (required)"),
    "Photos, captions\n\n" + CLEAN,
    CLEAN.replace("my dog.jpg", "my dog.JPG", 1),
    "Photos, summer 2026\n,,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    CLEAN.replace("A dog, ", "A dog,\n").replace(',"', ', "'),
    CLEAN.replace("\n", ",,\n") + "file_name,caption,split,,\n",
    CLEAN.replace(".jpg", ".JPG").replace("val", "Validation").replace("my ", "./my "),
    unicodedata.normalize("NFD", CLEAN),
    CLEAN.replace('twice",train', 'twice"'),
    "image,split,caption 1,caption 2\nmy dog,train,A dog running,It says woof twice\n"
    "café,dev,Un café très noir,\n7.0,test,,कुत्ता दौड़ रहा है\n",
    CLEAN.replace(
      '"A dog, running.",train\nmy dog.jpg,"It says ""woof"" twice"', "LIST"
    ).replace("LIST", "\"['A dog, running.', 'It says woof twice']\""),
  ],
)
def test_a_table_as_people_save_it_reads_as_its_clean_twin(tmp_path, text):
  assert gist(read(tmp_path, text)) == EXPECTED


def test_json_lines_and_json(tmp_path):
  rows = [*ROWS[:3], {"Image": 7, "captions": [ROWS[3]["caption"]], "split": "test"}]
  text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
  (tmp_path / "notes.csv").write_text("a,b\n")
  assert gist(read(tmp_path, text, "metadata.jsonl")) == EXPECTED
  found = captions.read_references(Path(runs.write(tmp_path / "a.json", rows)))
  assert found.keys() == EXPECTED.keys()


@pytest.mark.parametrize("seed", range(20))
def test_whatever_a_csv_writer_writes_comes_back(tmp_path, seed):
  rng = random.Random(seed)
  pieces = [*',;|\t"\n\r \\#é犬', "|||", "a", "dog"]
  expected = {
    f"photo {i}": [f"a{''.join(rng.choices(pieces, k=8))}z" for _ in range(i % 3 + 1)]
    for i in range(9)
  }
  with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=rng.randrange(2))
    writer.writerow(["caption", "image"])
    writer.writerows([x, f"{i}.jpg"] for i, texts in expected.items() for x in texts)
  assert {i: x["captions"] for i, x in read(tmp_path).items()} == expected


@pytest.mark.parametrize(
  ("row", "message"),
  [
    ("a.jpg,A dog, running,train\n", "line 6 has more cells"),
    ("a.jpg,A dog, running\n", "line 6: an unquoted comma"),
    ("a.jpg,A dog,running\n", "line 6: 'split' is 'running'"),
    ("a.jpg\n", "line 6 is cut short"),
    ("a.jpg,A dog run", "line 6 is cut short"),
    ('a.jpg,"A dog,train\nb.jpg,A cat,train\n', "line 6 to 7 has a stray quote"),
    (
      'a.jpg,"A dog,train\nb.jpg,A nail of 5",train\n',
      "line 6 to 7: an unclosed quote",
    ),
    ('1,"A dog,train\n2,A nail of 5",train\n', "line 6 to 7: an unclosed quote"),
    (",A dog,train\n", "line 6 names no photograph"),
    ("a.jpg,A dog,\n", "line 6: a.jpg has no split"),
    (
      "a.jpg,A,test\na.jpg,B,val\n",
      "line 7: a.jpg has the split 'val', but an earlier",
    ),
    ("a.jpg," + "a " * 4001 + ",test\n", "line 6: 4,001 words in a caption; the limit"),
  ],
)
def test_a_bad_row_is_named_or_skipped_and_listed(tmp_path, row, message):
  with pytest.raises(UserError, match=rf"captions\.csv, {message}.*data\.skip_bad"):
    read(tmp_path, CLEAN + row)
  assert gist(read(tmp_path, issues=(issues := DataIssues(skips=True)))) == EXPECTED
  assert [message in x["why"] for x in issues.skipped] == [True]


@pytest.mark.parametrize(
  ("name", "text", "message"),
  [
    ("a.xlsx", b"PK\3\4", "Cannot read the workbook"),
    ("a.ods", b"PK\3\4", "Save it as .xlsx"),
    ("a.csv", CLEAN.encode("utf-16-le"), "line 1 is not UTF-8"),
    ("a.csv", CLEAN.encode("utf-16")[:-1], "damaged UTF-16"),
    ("a.csv", CLEAN.encode("cp1252", "replace"), "line 4 is not UTF-8"),
    ("a.csv", 'caption,image\n"Stop,a.jpg\nA 5",b.jpg\n', "an unclosed quote"),
    ("a.csv", "image_id,file,caption\n1,a.jpg,A\n1,b.jpg,B\n", "1 is listed twice"),
    ("a.csv", "image_id,file,caption\n1,a.jpg,A\n2,a.jpg,B\n", "Give it one image_id"),
    (
      "a.csv",
      'image,caption,triples\na,A,"a b c, d e f, g h i"\n',
      "one triple or three",
    ),
    ("a.csv", "", "no header"),
    ("a.csv", CLEAN.partition("\n")[2], "no header"),
    ("a.csv", "file_name,caption\n", "no captions"),
    ("a.csv", "image,photo,caption\n", "'image' and 'photo' could each be"),
    ("a.csv", "image,text,description\n", "could each be the caption"),
    ("a.jsonl", "[" * 100_000, "line 1 is nested too deeply"),
    ("a.jsonl", '{"image": "a", "caption": 5}', "line 1: 'caption' should be text"),
  ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, text, message):
  with pytest.raises(UserError, match=message) as error:
    read(tmp_path, text, name)
  assert name in str(error.value)


def test_two_tables_need_a_choice(tmp_path):
  (tmp_path / "old.csv").write_text("file_name,caption\nold.jpg,A dog\n")
  with pytest.raises(UserError, match=r"old\.csv\. Name one with"):
    read(tmp_path, CLEAN)
  with pytest.raises(UserError, match=r"old\.csv\. Name one with"):
    read(tmp_path, CLEAN.encode("cp1252", "replace"))
  with pytest.raises(UserError, match=r"workbook .*captions\.xlsx"):
    read(tmp_path, b"PK", "captions.xlsx")


@pytest.mark.parametrize("groups", [3, 40])
def test_a_group_stays_in_one_split_and_no_split_is_empty(tmp_path, groups):
  rows = (f"{i}.jpg,A dog,{'Gg'[i % 2]}{i % groups}\n" for i in range(120))
  found = read(tmp_path, "image,caption,group\n" + "".join(rows))
  pairs = {(int(i) % groups, x["split"]) for i, x in found.items()}
  assert len(pairs) == groups and len({split for _, split in pairs}) == 3


def test_a_tables_splits_spread_over_groups_and_a_missing_one_is_held_out(tmp_path):
  text = "image,caption,split,group\na,A,test,x\nb,B,,x\nc,C,train,\nd,D,train,\n"
  found = [x["split"] for x in read(tmp_path, text).values()]
  assert found[:2] == ["test", "test"] and sorted(found[2:]) == ["train", "val"]
  with pytest.raises(UserError, match=r"group 'x', which is in test .* and val"):
    read(tmp_path, text.replace("B,,", "B,val,"))


@pytest.mark.parametrize(
  "value",
  [
    "Man, riding, horse; horse, next to, tree;",
    "man | riding | horse\nhorse|next to|tree",
    "(man, riding, horse), (horse, next to, tree)",
    ["man riding horse", dict(subject="horse", predicate="next to", object="tree")],
  ],
)
def test_triples_as_people_type_them(value):
  expected = [("man", "riding", "horse"), ("horse", "next to", "tree")]
  assert triples.parse(value, "here") == expected
  with pytest.raises(UserError, match="'horse next to tree' is not a triple"):
    triples.parse("horse next to tree", "here")


def locate(root, on_disk, listed):
  for name in on_disk:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).touch()
  images = read(root, "image,caption\n" + "".join(f"{x},A dog\n" for x in listed))
  found = photo_files.locate(Path(root), images, "the table", DataIssues())
  return {images[i]["file_name"]: str(x.relative_to(root)) for i, x in found.items()}


def test_photographs_are_found_however_they_are_spelled(tmp_path):
  expected = {
    "a.jpg": "My Photos/A.JPG",
    "a.png": "a.png",
    "café.jpg": unicodedata.normalize("NFD", "café.jpg"),
    "12": "My Photos/0012.jpeg",
    "C:/Users/me/My Photos/b.jpg": "My Photos/b.jpg",
    "cats/1.jpg": "pets/cats/1.jpg",
  }
  typed = [name.replace("/", "\\") for name in expected]
  assert locate(tmp_path, [*expected.values(), "pets/dogs/1.jpg"], typed) == expected


@pytest.mark.parametrize(
  ("listed", "message"),
  [
    (["1.jpg"], "could be any of"),
    (["birds/1.jpg"], "birds/1.jpg is not under"),
    (["cats/3.jpg"], "cats/3.jpg is not under"),
    (["2.jpg", "cats/2.jpg"], "are all the photograph"),
  ],
)
def test_no_other_photograph_stands_in(tmp_path, listed, message):
  with pytest.raises(UserError, match=message):
    locate(tmp_path, ["cats/1.jpg", "cats/2.jpg", "dogs/1.jpg", "3.jpg"], listed)


def test_kaggles_flickr30k_with_its_broken_row(tmp_path):
  text = (
    "image_name| comment_number| comment\n"
    '2199200615.jpg| 3| " Go " , says a sign .\n2199200615.jpg| 4   A dog runs .\n'
  )
  found = read(tmp_path, text, "results.csv", issues := DataIssues(), "flickr")
  assert found["2199200615"]["captions"] == ['" Go " , says a sign .', "A dog runs ."]
  assert issues.handled["rows without a separator: repaired"]["count"] == 1


def test_the_real_flickr8k_and_kaggles_copy_of_it(real_data, tmp_path):
  root = real_data / "specimens" / "flickr8k"
  texts = collections.defaultdict(list)
  for line in (root / "Flickr8k_text/Flickr8k.token.txt").read_text().splitlines():
    texts[line.partition("#")[0]].append(line.partition("\t")[2].strip())
  expected = {
    name: (split, texts[name])
    for split, word in (("train", "train"), ("val", "dev"), ("test", "test"))
    for name in (root / f"Flickr8k_text/Flickr_8k.{word}Images.txt").read_text().split()
  }
  found = read(root, issues=(issues := DataIssues()), source="flickr")
  assert {
    x["file_name"]: (x["split"], x["captions"]) for x in found.values()
  } == expected
  assert "Flickr8k has no photograph" in next(iter(issues.handled))
  assert (
    len(photo_files.locate(Path(root), found, "", DataIssues())) == len(expected) == 36
  )

  with (tmp_path / "captions.txt").open("w", newline="") as file:
    rows = [(name, x) for name in expected for x in texts[name]]
    csv.writer(file).writerows([("image", "caption"), *rows])
  for path in root.glob("*/Flickr_8k.*"):
    (tmp_path / path.name).symlink_to(path)
  assert gist(read(tmp_path, source="flickr")) == gist(found)

  path = real_data / "specimens/karpathy/dataset_flickr8k.json"
  ((entry,), (found,)) = (
    runs.read(path)["images"],
    read(path.parent, source="flickr").values(),
  )
  assert [x.split() for x in found["tokens"]] == [
    x["tokens"] for x in entry["sentences"]
  ]
  assert (found["file_name"], found["imgid"]) == (entry["filename"], "0")


@pytest.fixture
def own(tmp_path):
  """Twenty photographs. The first two are the same, and the last has no triple."""
  rows = ["file_name,caption,triples,split,notes"]
  for i in range(20):
    Image.new("RGB", (40, 30), (max(i, 1) * 12, 0, 0)).save(tmp_path / f"a {i}.PNG")
    split = {0: "test", 2: "val"}.get(i, "train")
    said = '"dog, on, hill; dog, chasing, dog"' * (i < 19)
    rows.append(f"a {i}.png,A dog on {'hill' if i > 3 else f'hill{i}'},{said},{split},")
  (tmp_path / "captions.csv").write_text("\n".join(rows) + "\n")
  settings = {"data.root": tmp_path, "regions.source": "grid", "regions.image_size": 32}
  return [
    "--config=configs/custom.py",
    *runs.flags(settings | {"regions.backbone": "tiny"}),
  ]


def test_the_summary(sgcap, own):
  found = sgcap(
    "prepare", *own, *runs.flags({"data.min_count": 2, "data.max_length": 3})
  )
  assert found["train"] == {
    "images": 18,
    "captions": 18,
    "regions": 18 * 4,
    "triples": 17 * 2,
    "empty_graphs": 1,
    "captions_cut_short": 18,
    "unknown_word_rate": round(2 / 72, 4),
  }
  assert (found["vocabulary"]["words"], found["val"]["unknown_word_rate"]) == (4, 0.25)
  pair = {"a 0.png": "test", "a 1.png": "train"}
  assert found["duplicate_photographs"] == {
    "sets": 1,
    "across_splits": 1,
    "first": [pair],
  }
  assert "'notes'" in found["handled"]["columns that are not used"]["first"][0]
  assert [x["as_learned"] for x in found["examples"]] == ["a dog on"] * 3
  assert found["examples"][0]["triples"] == ["dog, on, hill", "dog, chasing, dog"]


def test_missing_and_damaged_photographs_are_skipped_only_on_request(
  sgcap, own, tmp_path
):
  (tmp_path / "a 5.PNG").unlink()
  (tmp_path / "a 6.PNG").write_bytes((tmp_path / "a 6.PNG").read_bytes()[:60])
  assert "a 5.png is not under" in sgcap("prepare", *own, fails=True)
  found = sgcap("prepare", *own, "--config.data.skip_bad=True")
  assert (found["train"]["images"], found["skipped"]["count"]) == (16, 2)
  listed = runs.read(Path(found["skipped"]["listed_in"]))
  assert [x["image_id"] for x in listed] == ["a 5", "a 6"]


def test_the_threshold_and_lengths_are_fitted(tmp_path):
  rows = [f"{i}.jpg,{'a ' * 20}rare{i} less{i % 3}\n" for i in range(300)]
  (tmp_path / "captions.csv").write_text("image,caption\n" + "".join(rows))
  config = writers.config_for(tmp_path, {"graphs.source": "auto"}, "custom.py")
  assert (config.data.max_length, config.decode.max_length) == (23, 27)
  assert config.graphs.source == "grounded"
  for words, expected in (20, 1), (60, 5):
    text = "".join(rows).replace("a " * 20, "a " * words)
    (tmp_path / "captions.csv").write_text("image,caption\n" + text)
    config.data.min_count = None
    assert resolve.fitted(config).data.min_count == expected


@pytest.mark.usefixtures("lengthy")
def test_a_table_and_imported_regions_train_and_score(sgcap, own, tmp_path):
  images = [x | {"id": f"a {x['id'] - 1}"} for x in writers.invent(0, 20)]
  settings = {
    "regions.source": "files",
    "regions.files": writers.tsv(tmp_path / "features", images),
    "model.hidden": 8,
    "model.encoder.hidden": 8,
    "train.skip_padding": False,
    "train.cross_entropy.epochs": 1,
    "train.self_critical.epochs": 0,
    "evaluate.metrics": "Bleu",
  }
  flags = *own, f"--workdir={tmp_path / 'run'}", *runs.flags(settings)
  scores = sgcap(*flags)
  assert sgcap(*flags) == scores
  (result,) = runs.read(tmp_path / "run/results/test/captions.json")
  assert result["image_id"] == "a 0"
  path = runs.write(
    tmp_path / "r.json", [{"image_id": "a 0.png", "caption": "a dog on hill0"}]
  )
  files = f"--results={path}", f"--references={tmp_path / 'captions.csv'}"
  assert sgcap("score", *files, "--metrics=Bleu,CIDEr")["Bleu_4"] == pytest.approx(
    1, abs=1e-3
  )
  assert "on one, it is 0" in sgcap.err
