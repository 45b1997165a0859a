"""Each format of captions, and what is taken out of them."""

import layouts
import openpyxl
import pytest
from layouts import coco, lines

from sgcap_jax import UserError
from sgcap_jax._text import markers
from sgcap_jax.data._captions import captions as reading

SAID = {"p1.png": "A dog, running.", "p2.png": "Un café", "p3.png": "A cat sits"}
PHOTOS = {name: number for number, name in enumerate(SAID)}
ROWS = [{"image": name, "caption": text} for name, text in SAID.items()]


def typed(pattern):
  return "".join(pattern.format(x, text, x[:2]) + "\n" for x, text in SAID.items())


def captions(root, **data):
  images = layouts.importer(root, **data).images.values()
  return {x["file_name"].rpartition("/")[2][:2]: x["captions"] for x in images}


EXPECTED = {name[:2]: [text] for name, text in SAID.items()}
LAYOUTS = {
  "tabs": {"descriptions.txt": typed("{0}\t{1}")},
  "commas": {"a.csv": typed('{0},"{1}"')},
  "the name last": {"a.tsv": typed("{1}\t\t{0}")},
  "bars": {"a.txt": typed("{0} | {1}")},
  "colons": {"a.txt": typed("{0}: {1}")},
  "spaces": {"a.txt": typed("{0} {1}"), "README.txt": "Some notes\non 3 photographs"},
  "stems": {"a.txt": typed("{2} {1}")},
  "UTF-16": {"a.txt": typed("{0}\t{1}").encode("utf-16")},
  "tags": {"a.txt": typed("{0}#zhc#0 {1}")},
  "workers after": {"Flickr8k.token.txt": typed("{0}#0\t{1}\tw17")},
  "workers before": {"Flickr8k.token.txt": typed("{0}#0\tw17\t{1}")},
  "sidecars": {f"{name[:2]}.txt": f"{text}\n\n" for name, text in SAID.items()},
  "sidecars apart": {f"text/{name}.caption": text for name, text in SAID.items()},
  "mapping": {"a.json": SAID, "package.json": {"name": "x", "description": "y"}},
  "mapping of lists": {"a.json": {name: [text] for name, text in SAID.items()}},
  "mapping of rows": {"a.json": {x: {"caption": text} for x, text in SAID.items()}},
  "pairs": {"a.json": list(SAID.items())},
  "lines called JSON": {"a.json": lines(ROWS)},
  "beside results": {"val.json": ROWS, "results.json": [ROWS[0] | {"caption": "x"}]},
  "under a key": {
    "a.json": {
      "name": "x",
      "data": [
        dict(image_name=x[:2], image_path=f"x/{x}", caption_str=text, reference_strs=[])
        for x, text in SAID.items()
      ],
    }
  },
  "views": {"a.json": [dict(image_path=[x, "z.png"], report=SAID[x]) for x in SAID]},
  "a folder and a name": {"a.tsv": "filepath\tfilename\ttext\n" + typed("x\t{0}\t{1}")},
  "below a run": {
    "x/metadata.jsonl": lines(ROWS),
    **{f"run/{name}": ROWS for name in ("config.json", "data.json", "a/captions.json")},
  },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read(tmp_path, name):
  assert captions(layouts.write(tmp_path, PHOTOS | LAYOUTS[name])) == EXPECTED


def workbook(path, sheets):
  book = openpyxl.Workbook()
  for title, rows in sheets.items():
    sheet = book.create_sheet(title)
    for row in rows:
      sheet.append(row)
  book.save(path)


def test_a_workbook(tmp_path):
  header, path = ["Image", "Caption"], tmp_path / "my photos.xlsx"
  rows = [["Summer"], [], header, *SAID.items(), [], [7, "#N/A"], ["p4.png"]]
  workbook(path, {"Notes": [["a", "b"]], "Photos": rows})
  assert captions(tmp_path) == EXPECTED
  expected = {"1": "train", "2": "val", "3": "test"}
  workbook(path, {x.title(): [header, [int(i), "A dog"]] for i, x in expected.items()})
  assert layouts.splits(tmp_path) == expected
  workbook(path, {"Old": rows, "New": rows})
  with pytest.raises(UserError, match="on the sheets Old, New"):
    captions(tmp_path)
  workbook(path, {"A": [header, [None, "A dog"]]})
  with pytest.raises(UserError, match="sheet 'A', row 2 names no photograph"):
    captions(tmp_path)


@pytest.mark.parametrize(
  ("files", "message"),
  [
    (
      {"a.csv": "image,text,group\np1.png,A dog, running\n"},
      "line 2: an unquoted comma",
    ),
    ({"a.csv": "image;text;notes\np1.png;A dog; it runs\n"}, "an unquoted semicolon"),
    (
      {"a.csv": "image,text 1,text 2\np1.png,A dog, running\n"},
      "'running' its 'text 2'",
    ),
    ({"a.csv": "image, text, group\np1.png, A dog, on a hill.\n"}, "an unquoted comma"),
    ({"a.csv": typed("{0},{1}")}, "line 1 is not a name, ',' and a caption"),
    ({"a.csv": "foto,tekst\n" + typed('{0},"{1}"')}, "has no header"),
    ({"a.token": typed("{0}#0\t{1}") + "p1.png#1\tA\tdog"}, "line 4 has 2 tabs"),
    ({"captions.txt": "To do", "a.json": ROWS}, r"captions\.txt is in none.*a\.json"),
    ({"a.json": ROWS, "b.txt": typed("{0}\t{1}")}, r"any of .*a\.json, .*b\.txt"),
    ({"a.csv": "path,file,text\na.png,b.png,A dog\n"}, "names both"),
    ({"p1.txt": "0 0.5 0.5 0.1 0.1", "p2.txt": "1 0 0 1 1"}, "holds no captions"),
    ({"a.csv": "image,text\np1.png,N/A\n"}, "no captions to use.* 1 placeholders"),
  ],
)
def test_what_could_be_misread_is_refused(tmp_path, files, message):
  with pytest.raises(UserError, match=message):
    captions(layouts.write(tmp_path, PHOTOS | files))


@pytest.mark.parametrize("row", ["p1.png, A dog, my rex", 'p1.png,"A dog", rex'])
def test_a_space_after_a_separator_is_no_spill(tmp_path, row):
  layouts.write(tmp_path, {"a.csv": f"image,text,group\n{row}\n"})
  assert captions(tmp_path) == {"p1": ["A dog"]}


def test_placeholders():
  missing = "nan", " NULL", "n/a", "<NA>", "None.", "#ERROR!", "#N/A", "#¿NOMBRE?"
  assert all(map(reading.is_placeholder, missing))
  assert not any(map(reading.is_placeholder, ("None left", "#sunset!", "Nan bread")))


def test_flags_placeholders_and_markers_are_dropped_and_counted(tmp_path):
  content = coco(SAID)
  content["annotations"] = [
    dict(image_id=0, caption="<start> A dog. <end>", is_rejected=False),
    dict(image_id=0, caption="<start> nan <end>"),
    dict(image_id=0, caption="spam", is_rejected=True),
    dict(image_id=1, caption="Too dark.", is_precanned=1),
    dict(image_id=2, caption="startseq A cat endseq"),
  ]
  files = layouts.importer(layouts.write(tmp_path, {"a.json": content}))
  assert {i: (x["captions"], x["tokens"]) for i, x in files.images.items()} == {
    "0": (["A dog."], ["a dog"]),
    "2": (["A cat"], ["a cat"]),
  }
  assert layouts.counts(files) == {
    "captions flagged as precanned or rejected: left out": 2,
    "captions with start or end markers: markers dropped": 3,
    "placeholders such as N/A for a caption: left out": 1,
    "images without a caption: left out": 1,
  }


def test_a_word_is_a_marker_only_around_every_caption():
  assert markers.unwrap(["sos a dog eos", "SOS a cat EOS"]) == ["a dog", "a cat"]
  assert markers.unwrap(["a dog</s>", "a cat </s>"]) == ["a dog", "a cat"]
  plain = ["Start of a dead end", "A sign says [STOP]", "A dog"]
  assert markers.unwrap(plain) == plain


@pytest.mark.parametrize(
  "files",
  [
    {"a.csv": 'image,text,scene_graph\n1,A,"( dog , is , red )"\n2,B,( big tram )\n'},
    {
      "train.json": [dict(image=1, text="A", triples="dog, is, red")],
      "test.json": [dict(image=2, text="B", triples=[["big tram"]])],
    },
  ],
)
def test_triples_beside_captions_are_the_graphs(tmp_path, files):
  importer = layouts.importer(layouts.write(tmp_path, files), {"source": "files"})
  graphs = importer.graphs(importer.find_graphs()).read(["1", "2"])
  assert {i: (x["labels"], x["predicates"]) for i, x in graphs.items()} == {
    "1": (["dog", "red"], ["is"]),
    "2": (["big tram"], []),
  }
