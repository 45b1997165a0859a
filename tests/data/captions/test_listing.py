"""Listing a data set's folder, on disk and in a bucket."""

import collections
import os

import layouts
from etils.epath import Path

from sgcap_jax._runtime import storage
from sgcap_jax.data._captions import caption_files
from sgcap_jax.data._io import listing


def test_all_files_are_listed_once_through_links_and_loops(tmp_path):
  root = layouts.write(tmp_path / "root", {"a.txt": "", ".hidden/b.txt": ""})
  elsewhere = layouts.write(tmp_path / "elsewhere", {"c.txt": ""})
  (root / "linked").symlink_to(elsewhere)
  (elsewhere / "loop").symlink_to(root)
  (root / "broken").symlink_to(tmp_path / "gone")
  expected = [Path(root, name) for name in ("a.txt", ".hidden/b.txt", "linked/c.txt")]
  assert listing.files_under(Path(root)) == expected
  assert listing.files_under(expected[0]) == expected[:1]
  assert listing.files_under(Path(tmp_path, "gone")) == []


def test_the_search_for_captions_and_lists_reads_each_folder_once(
  tmp_path, monkeypatch
):
  tables = {f"x/{split}/a.csv": layouts.table([split]) for split in ("train", "test")}
  layouts.write(tmp_path, tables | {"splits/val.txt": "a.png"})
  reads, scandir = collections.Counter(), os.scandir
  monkeypatch.setattr(os, "scandir", lambda x: reads.update([x]) or scandir(x))
  files = caption_files.find(Path(tmp_path), None, "custom")
  assert [path.name for path in files.paths()] == ["a.csv", "a.csv", "val.txt"]
  assert set(reads.values()) == {1}


def test_a_bucket_is_searched_once_and_its_runs_are_left_out(monkeypatch):
  data = ["a.csv", "annotations/b.json", "x/test/c.jpg", "x/train/y/d.jpg"]
  others = [".git/e", "run/config.json", "run/data.json"]
  root, searched = Path("gs://bucket/data"), []

  def files_under(folder):
    searched.append(folder)
    return [root / name for name in data + others]

  monkeypatch.setattr(storage, "files_under", files_under)
  files = listing.Listing(root)
  assert list(files.walk(root)) == data
  assert list(files.walk(root, depth=2)) == data[:3]
  assert files.near_root == [root / name for name in data[:2]]
  assert files.split_of(root / data[3]) == "train"
  assert searched == [root]
