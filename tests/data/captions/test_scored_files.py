"""The shapes in which `score` takes results and references."""

import layouts
import pytest
from etils.epath import Path

from sgcap_jax import UserError
from sgcap_jax.data._captions import captions
from sgcap_jax.data._io.issues import DataIssues

SAID = {"1": "a dog", "2": ""}
TRUE = {"1": ["A dog", "A pup"], "2": ["A cat"]}
ENTRIES = [{"image_id": int(i), "caption": text} for i, text in SAID.items()]
COCO = {
  "images": [{"id": 1, "file_name": "dog.jpg"}, {"id": 2, "file_name": "cat.jpg"}],
  "annotations": [dict(image_id=i, caption=x) for i in TRUE for x in TRUE[i]],
}
BOTH = (
  "image,reference 1,reference 2,prediction\n1.jpg,A dog,A pup,a dog\n2.jpg,A cat,,\n"
)


def written(root, name, content):
  return Path(layouts.write(root, {name: content}) / name)


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("r.json", ENTRIES),
    ("r.json", {"annotations": ENTRIES}),
    ("r.json", SAID),
    ("r.json", {i: [text] for i, text in SAID.items()}),
    ("r.json", {i: [{"caption": text}] for i, text in SAID.items()}),
    ("r.json", {"dog.jpg": "a dog", "photos/cat.jpg": ""}),
    ("r.json", [x | {"prediction": x["caption"], "caption": "?"} for x in ENTRIES]),
    ("r.jsonl", layouts.lines(ENTRIES)),
    ("r.csv", BOTH),
    ("r.tsv", "image_id\tcaption\n1\ta dog\n2\t\n"),
  ],
)
def test_results(tmp_path, name, content):
  references = captions.read_references(written(tmp_path, "c.json", COCO))
  results = captions.read_results(written(tmp_path, name, content))
  assert captions.by_reference_ids(results, references) == SAID


@pytest.mark.parametrize(
  ("name", "content"), [("c.json", COCO), ("c.json", TRUE), ("c.csv", BOTH)]
)
def test_references(tmp_path, name, content):
  assert captions.read_references(written(tmp_path, name, content)) == TRUE


def printed(name, caption):
  """A line of `sgcap caption --count=2 --draw`."""
  triple = dict(subject="dog", predicate="on", object="sofa", score=1, pair=[0, 1])
  return {
    "file": name,
    "caption": caption,
    "objects": [{"label": "dog", "attributes": [], "score": 1, "box": None}],
    "triples": [triple],
    "captions": [{"caption": x, "log_prob": -1.5} for x in (caption, "a zebra")],
    "drawing": "drawn/dog.png",
  }


@pytest.mark.parametrize("name", ["r.jsonl", "r.json", "r.txt", "results"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("has_error", [False, True])
def test_what_caption_prints_is_results(tmp_path, caplog, name, count, has_error):
  lines = [{"file": "cut.jpg", "error": "Cannot read it."}] * has_error
  lines += [printed("/home/me/dog.jpg", "a dog"), printed("cat.jpg", "")][:count]
  references = captions.read_references(written(tmp_path, "c.json", COCO))
  results = captions.read_results(written(tmp_path, name, layouts.lines(lines)))
  assert captions.by_reference_ids(results, references) == dict([*SAID.items()][:count])
  assert ("error for cut.jpg: not scored" in caplog.text) == has_error


@pytest.mark.parametrize("name", ["c.jsonl", "c.json", "c.csv"])
@pytest.mark.parametrize(
  "cells",
  [
    {"captions": [{"caption": "A dog"}, {"caption": "A pup", "id": 7}]},
    {"captions": [{"text": "A dog", "by": "ann"}, "A pup", {"text": None}]},
    {"sentences": [{"raw": x, "tokens": x.split()} for x in TRUE["1"]]},
    {"sentences": {"raw": TRUE["1"], "sentid": [1, 2]}},
    {"caption1": {"text": "A dog"}, "caption2": {"text": "A pup"}},
    {"caption": "A dog", "captions": [{"caption": x} for x in TRUE["1"]]},
    {"captions": [*TRUE["1"], {"caption": "Too blurred", "is_rejected": True}]},
  ],
)
def test_captions_may_be_objects(tmp_path, name, cells):
  row = {"file_name": "1.jpg", **cells}
  content = {
    "c.jsonl": layouts.lines([row]),
    "c.json": [row],
    "c.csv": ",".join(row) + "\n" + ",".join(f'"{x}"' for x in row.values()),
  }
  (image,) = captions.read_images(written(tmp_path, name, content[name]), DataIssues())
  assert [text for text in image.captions if text] == TRUE["1"]


@pytest.mark.parametrize("entry", [{"en": "A dog"}, {"text": 1}, {"caption": {}}])
def test_an_object_without_a_text_is_refused(tmp_path, entry):
  lines = layouts.lines([{"file_name": "1.jpg", "captions": [entry]}])
  with pytest.raises(UserError, match=r"line 1: 'caption' should be text"):
    captions.read_references(written(tmp_path, "c.jsonl", lines))


@pytest.mark.parametrize("name", ["c.csv", "c.txt", "c.jsonl"])
def test_a_description_of_several_pages_is_read_whole(tmp_path, name):
  text = " ".join(f"Dog {number} sits." for number in range(1000))
  content = {
    "c.csv": f"file_name,caption\n1.jpg,{text}\n",
    "c.txt": f"1.jpg\t{text}\n",
    "c.jsonl": layouts.lines([{"file_name": "1.jpg", "caption": text}]),
  }
  file = written(tmp_path, name, content[name])
  assert captions.read_references(file) == {"1": [text]}
  assert captions.read_results(file) == {"1": text}


def test_references_are_not_taken_for_results(tmp_path):
  with pytest.raises(UserError, match=r"image 1 has 2 captions in r\.json"):
    captions.read_results(written(tmp_path, "r.json", TRUE))
  with pytest.raises(UserError, match="no header"):
    captions.read_results(written(tmp_path, "r.csv", "image,reference\n1.jpg,A dog\n"))


def test_an_image_with_only_flagged_references_is_not_scored(tmp_path, caplog):
  flagged = [x | {"is_rejected": x["caption"] != "A dog"} for x in COCO["annotations"]]
  found = captions.read_references(
    written(tmp_path, "c.json", {"annotations": flagged})
  )
  assert found == {"1": ["A dog"]}
  assert captions.by_reference_ids(SAID | {"3": "x"}, found) == {"1": "a dog", "3": "x"}
  assert "2 captions flagged" in caplog.text and "images 2: not scored" in caplog.text
