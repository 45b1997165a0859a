"""Splits that no file gives: near their shares, stable, and whole for copies."""

import collections

import layouts
import pytest
from layouts import table
from PIL import Image

from sgcap_jax.data._captions import splits
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import CaptionedImage

FRACTIONS = {"val": 0.1, "test": 0.1}


def hashed(names, seed=0, copies=()):
  images = [CaptionedImage(name, name, [], "", "train") for name in names]
  splits.hold_out(images, seed, FRACTIONS, copies)
  return [image.split for image in images]


@pytest.mark.parametrize(
  ("count", "sizes"), [(3, {1}), (12, {1}), (80, {7, 8, 9}), (200, {*range(18, 23)})]
)
def test_small_sets_are_near_their_shares(count, sizes):
  for seed in range(30):
    found = hashed([f"p{i}.jpg" for i in range(count)], seed)
    assert {found.count("val"), found.count("test")} <= sizes


@pytest.mark.parametrize("pattern", ["p{}.jpg", "case {}/front.jpg"])
def test_a_split_survives_a_move_and_more_images(pattern):
  names = [pattern.format(i) for i in range(6000)]
  assert hashed(names)[:5000] == hashed(names[:5000])
  assert hashed(f"all/photos/{name}" for name in names[:40]) == hashed(names[:40])


def test_copies_whose_images_were_all_left_out_change_no_split():
  names = [f"p{i}.jpg" for i in range(12)]
  assert hashed(names, copies=[["wordless", "wordless copy"]]) == hashed(names)


def splits_of_pairs(root):
  found = layouts.splits(root)
  return [(found[f"{i}.png"], found[f"copy of {i}.bmp"]) for i in range(20)]


@pytest.mark.parametrize("has_test", [False, True])
def test_copies_share_a_split_and_are_part_of_the_key(tmp_path, has_test, monkeypatch):
  files = {f"{i}.png": i for i in range(20)}
  files |= {f"copy of {i}.bmp": 100 + i for i in range(20)}
  lists = {"test.txt": "gone.png"} if has_test else {}
  layouts.write(tmp_path, files | lists | {"a.csv": table([*files, "gone.png"])})
  assert any(a != b for a, b in splits_of_pairs(tmp_path))

  layouts.write(tmp_path, {f"copy of {i}.bmp": i for i in range(10)})  # the pixels
  for i in range(10, 20):  # the bytes
    (tmp_path / f"copy of {i}.bmp").write_bytes((tmp_path / f"{i}.png").read_bytes())
  pairs = splits_of_pairs(tmp_path)
  assert all(a == b for a, b in pairs)
  assert collections.Counter(a for a, _ in pairs)["val"] == 2
  monkeypatch.delattr(photos, "stored_size")  # What was found is remembered.
  assert splits_of_pairs(tmp_path) == pairs


def test_a_copy_of_a_given_test_image_is_not_taken_for_validation(tmp_path):
  files = {"a.png": 1, "b.png": 2, "c.png": 3, "t.png": 1, "u.png": 2, "z.png": b"?"}
  layouts.write(tmp_path, files | {"a.csv": table(files), "test.txt": "t.png\nu.png"})
  for seed in range(4):
    found = layouts.splits(tmp_path, split_seed=seed)
    assert (found["a.png"], found["b.png"]) == ("train", "train")


def test_jpegs_that_differ_only_in_their_tags_are_copies(tmp_path):
  for i in range(12):
    picture = Image.new("RGB", (16, 16), (i // 2 * 40, 0, 0))
    picture.save(tmp_path / f"{i}.jpg", comment=str(i))
  layouts.write(tmp_path, {"a.csv": table(f"{i}.jpg" for i in range(12))})
  found = list(layouts.splits(tmp_path).values())
  assert found[::2] == found[1::2] and len(set(found)) == 3
