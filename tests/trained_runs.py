"""Fixtures of trained runs, which the tests of several files share."""

import shutil
import types

import little_coco
import own_photos
import pytest

from sgcap_jax import main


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
