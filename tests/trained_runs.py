"""Fixtures of trained runs, which the tests of several files share."""

import shutil
import types

import little_coco
import own_photos
import pytest
import random_networks
import runs

from sgcap_jax import inference, main


@pytest.fixture(scope="session")
def own_run(tmp_path_factory):
  """A run that has learned a dozen photographs. Its paths hold awkward characters."""
  top = tmp_path_factory.mktemp("own") / "thesis [draft]"
  root, workdir = top / "photos", top / "run[1]"
  captions = own_photos.write(root)
  assert main.main(own_photos.command(root, workdir)) == 0
  return types.SimpleNamespace(root=root, workdir=workdir, captions=captions)


@pytest.fixture
def own_root(own_run):
  """The folder of `own_run`'s photographs."""
  return own_run.root


@pytest.fixture
def own_workdir(own_run, tmp_path):
  """A copy of `own_run`'s workdir, which the test may change."""
  return shutil.copytree(own_run.workdir, tmp_path / "run")


@pytest.fixture(scope="session")
def coco_run(tmp_path_factory, lengthy):
  """The workdir of a run on `little_coco`, which is in its parent folder."""
  root = little_coco.write(tmp_path_factory.mktemp("coco"))
  assert main.main(little_coco.command(root, root / "a")) == 0
  return root / "a"


@pytest.fixture(scope="session")
def owl(tmp_path_factory):
  weights = random_networks.write_owl(tmp_path_factory.mktemp("owl"))
  return {
    "detector.weights": weights,
    "detector.image_size": 64,
    "detector.threshold": 0,
  }


@pytest.fixture(scope="session")
def grounded(tmp_path_factory, owl, lengthy):
  top = tmp_path_factory.mktemp("grounded")
  captions = own_photos.write(top / "photos", "A {} disc lies on a table.", count=24)
  settings = (
    own_photos.CHEAP | owl | {"graphs.source": "auto", "model.encoder.hidden": 8}
  )
  settings |= own_photos.STEADY | {
    "train.graph_only": 0.4,
    "train.cross_entropy.epochs": 200,
    # A random detector's boxes give a disc's colour away, and a model that reads it
    # from them never learns to follow a focus.
    "graphs.corrupt.shuffle": 1,
    "graphs.max_relations": 2,
    "vectors.width": 8,
    "model.dropout": 0.1,
    "data.dir": top / "data",
    "graphs.max_objects": 4,
  }
  with runs.brief_grounder():
    assert main.main(own_photos.command(top / "photos", top / "run", settings)) == 0
  green = next(path for path, text in captions.items() if "green" in text)
  return types.SimpleNamespace(
    top=top,
    workdir=top / "run",
    settings=settings,
    green=green,
    captioner=inference.load(top / "run"),
  )
