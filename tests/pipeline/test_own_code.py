"""An edit of the user's own code is noticed, and nothing else is."""

import importlib
import linecache
import sys

import pytest
import runs

from sgcap_jax import UserError, experiment
from sgcap_jax._pipeline.runs import own_code

HELPERS = "def squash(x):\n  return x / 2\n"
ENCODER = '''
import flax.linen as nn
import lab_helpers
from sgcap_jax import models

SCALE = 2.0

class Unused:
  size = 1

class Base(nn.Module):
  num_labels: int
  width: int = 8

class Encoder(Base):
  """It embeds the labels."""

  @nn.compact
  def __call__(self, graph):
    x = nn.Embed(self.num_labels, self.width)(graph.labels)  # [N, W]
    return models.Items(SCALE * lab_helpers.squash(x), graph.object_mask)
'''
TARGETS = {"model.encoder.target": "lab_encoder:Encoder"}


@pytest.fixture
def edit(tmp_path, monkeypatch):
  """Writes the two modules with one text replaced, as a new process would see them."""
  (folder := tmp_path / "lab").mkdir()
  monkeypatch.syspath_prepend(folder)
  monkeypatch.setattr(sys, "dont_write_bytecode", True)

  def write(old="", new=""):
    assert old in HELPERS + ENCODER
    for name, source in {"lab_helpers": HELPERS, "lab_encoder": ENCODER}.items():
      (folder / f"{name}.py").write_text(source.replace(old, new))
      sys.modules.pop(name, None)
    importlib.invalidate_caches()
    linecache.clearcache()

  write()
  yield write
  write()


@pytest.mark.parametrize(
  ("old", "new", "counts"),
  [
    ("SCALE * lab", "-SCALE * lab", True),
    ("SCALE = 2.0", "SCALE = 3.0", True),
    ("x / 2", "x / 3", True),
    ("width: int = 8", "width: int = 9", True),
    ("  # [N, W]", "\n", False),
    ("It embeds the labels.", "Embeds them.", False),
    ("size = 1", "size = 2", False),
  ],
)
def test_what_counts_as_an_edit(edit, old, new, counts):
  before = own_code.hashes(TARGETS)
  edit(old, new)
  assert (own_code.hashes(TARGETS) != before) == counts


def test_a_class_may_be_renamed(edit):
  before = own_code.hashes(TARGETS)
  edit("class Encoder", "class Better")
  assert own_code.hashes({"model.encoder.target": "lab_encoder:Better"}) == before


def test_edited_code_gives_no_result_unasked(edit, tmp_path, lengthy, caplog):
  settings = {"train.max_steps": 2, "train.self_critical.epochs": 0}
  config = runs.tiny_config(settings | {"decode.method": "greedy"})
  config.model.encoder = {"target": "lab_encoder:Encoder"}
  experiment.train(config, workdir := tmp_path / "run")
  stored = {x: x.read_bytes() for x in workdir.glob("results/*/*")}
  edit("x / 2", "x / 3")
  for command in (
    lambda: experiment.train(config, workdir),
    lambda: experiment.evaluate(workdir),
    lambda: experiment.open(workdir).results("val"),
  ):
    with pytest.raises(
      UserError, match=r"lab_encoder:Encoder \(model.encoder\) was ed"
    ):
      command()
  assert "was edited" in caplog.text
  assert {x: x.read_bytes() for x in workdir.glob("results/*/*")} == stored

  accept = {"train.accept_edited_code": True}
  assert "was edited" in experiment.evaluate(workdir, "test", accept)["changes"][0]
  assert all(file.read_bytes() == contents for file, contents in stored.items())
  assert experiment.train(config, workdir, accept).scores()["edited_code"]
  edit("x / 2", "x / 4")
  with pytest.raises(UserError, match="was edited"):
    experiment.evaluate(workdir)
