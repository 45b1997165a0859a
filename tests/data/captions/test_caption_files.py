"""COCO's and Karpathy's files, and the splits."""

import collections

import pytest
import runs
from etils.epath import Path

from sgcap_jax import UserError
from sgcap_jax.data._captions import caption_files, captions
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.tokenizers import UnicodeTokenizer

COCO = "annotations/captions_val2014.json"


def coco(ids):
  return {
    "images": [{"id": i, "file_name": f"{i}.jpg"} for i in ids],
    "annotations": [{"image_id": i, "caption": f"Café {i}."} for i in ids],
  }


def karpathy(*splits):
  shared = {"filepath": "val2014", "sentences": [{"raw": "A Dog.", "tokens": ["x"]}]}
  images = [
    {"cocoid": i, "imgid": 9, "filename": f"{i}.jpg", "split": split, **shared}
    for i, split in enumerate(splits, 1)
  ]
  return {"images": images}


def read(root, file=None, seed=0, source="coco"):
  files = caption_files.find(root and Path(root), file and Path(file), source)
  return captions.read(
    files,
    DataIssues(),
    tokenizer=UnicodeTokenizer(),
    split_seed=seed,
    val_fraction=0.1,
    test_fraction=0.2,
  )


def splits(*args, **options):
  return {i: record["split"] for i, record in read(*args, **options).items()}


def write_lists(root, val, test="3\n"):
  runs.write(root / COCO, coco([1, 2, 3, 40]))
  (root / "karpathy_val_images.txt").write_bytes(val.encode(errors="surrogateescape"))
  (root / "karpathy_test_images.txt").write_text(test)


def test_karpathys_file_gives_captions_and_splits_with_restval_in_train(tmp_path):
  runs.write(tmp_path / "dataset_coco.json", karpathy("restval", "val", "test"))
  assert read(tmp_path)["1"] | {"size": None} == {
    "size": None,
    "coco_id": "1",
    "imgid": "",
    "group": [],
    "split": "train",
    "file_name": "val2014/1.jpg",
    "captions": ["A Dog."],
    "tokens": ["a dog"],
  }
  own = runs.write(tmp_path / "mine.json", coco([3, 2]))
  assert splits(tmp_path, own) == {"2": "val", "3": "test"}
  assert read(tmp_path, own)["3"]["tokens"] == ["café 3"]
  with pytest.raises(UserError, match="gives no split for image 4"):
    read(tmp_path, runs.write(own, coco([3, 4])))


def test_a_list_beside_karpathys_file_is_counted_and_changes_no_split(tmp_path):
  runs.write(tmp_path / "dataset_coco.json", karpathy("train", "val", "test"))
  (tmp_path / "test.txt").write_text("1.jpg")
  files, issues = caption_files.find(Path(tmp_path), None, "coco"), DataIssues()
  images = captions.with_given_splits(files, issues).images
  assert [image.split for image in images] == ["train", "val", "test"]
  assert [x["first"] for x in issues.handled.values()] == [[str(tmp_path / "test.txt")]]


@pytest.mark.parametrize("name", ["birds.json", "dataset_birds.json"])
def test_a_users_own_ids_are_not_taken_for_cocos(tmp_path, name):
  file = runs.write(tmp_path / name, coco([1, 2, 3]))
  assert read(tmp_path, file, source="custom")["1"]["coco_id"] == ""
  assert read(tmp_path, file, source="coco")["1"]["coco_id"] == "1"


@pytest.mark.parametrize(
  "text",
  [
    "val2014/COCO_val2014_000000000002.jpg 2\nCOCO_val2014_000000000040.jpg 40\n",
    "\ufeff2\r\n\r\n 040 \r\n",
    "COCO_val2014_000000000002.JPG\rmy photos\\COCO_val2014_000000000040.jpg",
    "a/2.jpg\t2\na/40.jpg,40\n",
  ],
)
def test_split_lists_as_people_save_them(tmp_path, text):
  write_lists(tmp_path, text)
  assert splits(tmp_path) == {"1": "train", "2": "val", "3": "test", "40": "val"}


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("2\n3\n", "Image 3 is in both"),
    ("2\nimage two\n", "line 2"),
    ("\n", "lists no images"),
    ("2\udce9", "Save it as UTF-8"),
  ],
)
def test_bad_split_lists(tmp_path, text, message):
  write_lists(tmp_path, text)
  with pytest.raises(UserError, match=message):
    read(tmp_path)


def test_the_hashed_split_follows_the_seed_and_adding_images_moves_none(tmp_path):
  few = splits(None, runs.write(tmp_path / "few.json", coco(range(3000, 0, -1))))
  many_file = runs.write(tmp_path / "many.json", coco(range(4000)))
  many = splits(None, many_file)
  assert few.items() <= many.items()
  assert many != splits(None, many_file, seed=1)
  expected = {"train": 2800, "val": 400, "test": 800}
  assert collections.Counter(many.values()) == pytest.approx(expected, abs=60)


@pytest.mark.parametrize(
  ("content", "message"),
  [
    (coco([1, "01"]), "Image 1 is listed twice"),
    (coco([1]) | {"images": []}, "captions for image 1, which its 'images' list lacks"),
    (coco([1]) | {"annotations": [{"image_id": 1, "bbox": []}]}, "has no 'caption'"),
    (coco([1]) | {"annotations": [{"image_id": 1, "caption": "."}]}, "no captions"),
    (karpathy("all"), r"images\[0\]: 'split' is 'all'"),
    ([1], "should be a JSON object"),
  ],
)
def test_bad_captions_are_named(tmp_path, content, message):
  runs.write(tmp_path / COCO, content)
  with pytest.raises(UserError, match=message) as error:
    read(tmp_path)
  assert "captions_val2014.json" in str(error.value)


def test_real_files(real_data):
  found = collections.Counter(splits(real_data / "coco_val2014").values())
  assert found == {"train": 6098, "val": 1017, "test": 1012}
  records = read(real_data / "specimens" / "coco2017")
  assert (len(records), sum(len(r["captions"]) for r in records.values())) == (16, 80)
  ((image_id, record),) = read(real_data / "specimens" / "karpathy").items()
  assert record["file_name"].endswith(f"2014_{int(image_id):012d}.jpg")
  assert len(record["tokens"]) == 5
