"""Stored and imported files are data: none runs code, or has another file read."""

import ast
import os
import pathlib
import pickle

import h5py
import numpy as np
import pytest
import runs
import writers
from etils.epath import Path

import sgcap_jax
from sgcap_jax import UserError
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._text import word_vectors

UNPICKLERS = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "shelve", "torch"}
UNPICKLERS |= {"marshal", "pandas"}
GENSIMS = {"KeyedVectors", "Word2Vec", "FastText", "SaveLoad"}


def unpickles(node):
  if isinstance(node, ast.Import | ast.ImportFrom):
    modules = [getattr(node, "module", None) or x.name for x in node.names]
    return any(name.split(".")[0] in UNPICKLERS for name in modules)
  if isinstance(node, ast.keyword) and node.arg == "allow_pickle":
    return ast.unparse(node.value) != "False"
  if isinstance(node, ast.Attribute) and node.attr == "load":
    return ast.unparse(node.value).split(".")[-1] in GENSIMS
  return False


def test_only_the_reader_of_plain_pickles_unpickles():
  files = pathlib.Path(sgcap_jax.__file__).parent.rglob("*.py")
  found = [x for x in files if any(map(unpickles, ast.walk(ast.parse(x.read_bytes()))))]
  assert [x.parent.name for x in found] == ["_io"]


@pytest.fixture
def images(tmp_path):
  writers.coco(tmp_path, found := writers.invent(0))
  return found


@pytest.fixture
def code(tmp_path):
  """An array whose unpickling would make a folder."""

  class MakesAFolder:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "made"),)

  yield np.array([[MakesAFolder()]])
  assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
  ("write", "name"),
  [
    (writers.npy, "clip_att/1.npy"),
    (writers.npy, "clip_box/1.npy"),
    (writers.npz, "cocobu_att/1.npz"),
  ],
)
def test_pickled_features_are_refused(tmp_path, images, code, write, name):
  path = write(tmp_path / "features", images) / name
  np.savez(path, feat=code) if path.suffix == ".npz" else np.save(path, code)
  with pytest.raises(UserError, match=f"{name} is object"):
    writers.records(tmp_path, "regions", tmp_path / "features")


def test_pickled_word_vectors_are_refused(tmp_path, code):
  (path := Path(tmp_path, "vectors.kv")).write_bytes(pickle.dumps(code))
  with pytest.raises(UserError, match=r"Cannot read .*vectors\.kv"):
    word_vectors.read_rows(path, ["dog"], 1)


def test_a_workdirs_pickled_vectors_are_refused(tmp_path, code):
  runs.write(tmp_path / "vocabulary.json", dict(words=["a"], labels=["a"]))
  np.savez(tmp_path / "word_vectors.npz", words=code, vectors=code, mean_norm=code)
  with pytest.raises(ValueError, match="pickle"):
    Lexicon.load(Path(tmp_path))


def linked(file, name, other):
  file[name] = h5py.ExternalLink(other.filename, name)


def virtual(file, name, other):
  layout = h5py.VirtualLayout(other[name].shape, other[name].dtype)
  layout[:] = h5py.VirtualSource(other[name])
  file.create_virtual_dataset(name, layout)


def stored_outside(file, name, other):
  array = other[name]
  place = other.filename, array.id.get_offset(), array.nbytes
  file.create_dataset(name, array.shape, array.dtype, external=[place])


@pytest.mark.parametrize("link", [linked, virtual, stored_outside])
@pytest.mark.parametrize(
  ("write", "kind", "file_name", "name"),
  [
    (writers.hdf5, "regions", "coco_detections.hdf5", "1_features"),
    (writers.vg150, "graphs", "VG-SGG.h5", "labels"),
  ],
)
def test_hdf5_reads_no_other_file(tmp_path, images, link, write, kind, file_name, name):
  path = write(tmp_path / "files", images) / file_name
  with h5py.File(path, "a") as file, h5py.File(tmp_path / "other", "w") as other:
    other[name] = file[name][()]
    del file[name]
    link(file, name, other)
  with pytest.raises(UserError, match=f"{name} is a link to another file"):
    writers.records(tmp_path, kind, path)
