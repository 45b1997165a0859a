"""What stored settings may name."""

import sys

import pytest
import runs
import test_extending
from etils.epath import Path
from own_photos import command

from sgcap_jax import UserError, defaults, inference
from sgcap_jax._pipeline.config import configs, trust

MODULE = """\
import pathlib
import flax.linen as nn
pathlib.Path(__file__).with_suffix(".ran").touch()
class Model(nn.Module): pass
class Other:
  def __call__(self): pass
def make(): pass
"""
REWARD = "train.self_critical.task.reward"


@pytest.fixture
def load(tmp_path, monkeypatch):
  """Stores a config with one target set, and reads it back."""
  (tmp_path / "run").mkdir()
  for file in ("lab_mine.py", "run/lab_theirs.py"):
    (tmp_path / file).write_text(MODULE)
  for name, text in test_extending.FILES.items():
    (tmp_path / name).write_text(text)
  monkeypatch.syspath_prepend(tmp_path)
  monkeypatch.syspath_prepend(tmp_path / "run")  # As if it were the working directory.

  def load(key, target):
    values = section = defaults.captioning().to_dict()
    for name in key.split("."):
      section = section[name]
    section["target"] = target
    file = runs.write(tmp_path / "run" / "config.json", values)
    return configs.from_file(str(file))[key].target

  yield load
  for name in [x for x in sys.modules if x.startswith(("lab_", "run."))]:
    del sys.modules[name]
  sys.modules.pop("run", None)


@pytest.mark.parametrize(
  ("key", "target"),
  [
    ("model", "lab_captioner:GatedGRU"),
    ("model", "lab_mine.Model"),
    ("model.encoder", "lab_encoder:TripleMLP"),
    ("parser.model", "sgcap_jax.models:FrequencyBaseline"),
    (REWARD, "lab_reward:BriefCider.from_references"),
    ("train.self_critical.task", "sgcap_jax.tasks:CrossEntropy"),
    ("data.tokenizer", "sgcap_jax.tokenizers:PtbTokenizer"),
  ],
)
def test_a_class_of_the_expected_kind_is_taken(load, key, target):
  assert load(key, target) == target


@pytest.mark.parametrize(
  ("key", "target"),
  [
    ("model", "os:makedirs"),
    ("model", "os.makedirs"),
    ("model", "sgcap_jax._pipeline.config.configs:os.makedirs"),
    ("model", "sgcap_jax._pipeline.config.configs:from_file"),
    ("model", "sgcap_jax.models:CombinedCaptioner.init"),
    ("model", "lab_mine:make"),
    ("model.encoder", "lab_mine:Other"),
    ("parser.model", "numpy:load"),
    ("data.tokenizer", "lab_mine:Model"),
    ("train.cross_entropy.task", "subprocess:Popen"),
    (REWARD, "lab_mine:Other"),
    (REWARD, "gensim.utils:SaveLoad.load"),
  ],
)
def test_anything_else_needs_trust_in_its_module(load, key, target):
  with pytest.raises(UserError, match="was not run") as refusal:
    load(key, target)
  assert f"config.json has {key}.target={target!r}" in str(refusal.value)
  module = str(refusal.value).split("--trust=")[1].split(",")[0]
  with trust.trusting([module[:-1]]), pytest.raises(UserError):
    load(key, target)
  with trust.trusting([module]):
    assert load(key, target) == target


@pytest.mark.parametrize(
  "target", ["lab_theirs:Model", "lab_theirs.Model", "run.lab_theirs:Model"]
)
def test_nothing_is_imported_from_the_stored_folder(load, tmp_path, target):
  with pytest.raises(UserError, match="its module lies in"):
    load("model", target)
  assert not (tmp_path / "run" / "lab_theirs.ran").exists()


def test_stored_jars_are_not_run(tmp_path):
  config = defaults.captioning()
  config.evaluate.spice_jars = str(tmp_path / "jars")
  file = runs.write(tmp_path / "run" / "config.json", config.to_dict())
  assert configs.from_file(str(file)).evaluate.spice_jars is None


def test_a_package_that_holds_the_stored_folder_is_not_imported(
  load, tmp_path, monkeypatch
):
  monkeypatch.syspath_prepend(tmp_path.parent)
  with pytest.raises(UserError, match="may have come with it"):
    load("model", f"{tmp_path.name}.lab_mine:Model")
  assert not (tmp_path / "lab_mine.ran").exists()


def test_a_trusted_target_opens_no_module(load):
  with trust.trusting((), ["os", " os", "os:getcwd"]):
    assert load("model", "os:getcwd")
    with pytest.raises(UserError, match="was not run"):
      load("model", "os:makedirs")


def test_stored_settings_send_no_data_to_another_bucket(tmp_path):
  values = defaults.captioning().to_dict()
  values["data"]["dir"] = "gs://theirs/data"
  for folder, kept in (
    (tmp_path, False),
    ("gs://ours/a", False),
    ("gs://theirs/a", True),
  ):
    config = configs.from_stored(values, Path(folder, "config.json"), Path(folder))
    assert bool(config.data.dir) == kept


def test_a_runs_folder_stays_distrusted_for_the_settings_it_leads_to(load, tmp_path):
  values, other = defaults.parsing().to_dict(), Path(tmp_path, "parser")
  values["model"]["target"] = "lab_theirs:Model"
  with trust.trusting([]):
    load("model", "lab_mine:Model")
    with pytest.raises(UserError, match="its module lies in"):
      configs.from_stored(values, other / "parser.json", other)


def test_no_command_calls_what_stored_settings_name(
  sgcap, own_root, own_workdir, tmp_path
):
  made = tmp_path / "made"
  spec = {"target": "os:makedirs", "name": str(made)}
  runs.edit(own_workdir / "config.json", lambda x: x["model"].update(encoder=spec))
  for arguments in (
    ["caption", f"--workdir={own_workdir}", own_root],
    ["evaluate", f"--workdir={own_workdir}"],
    [
      "evaluate",
      f"--workdir={own_root.parent / 'run[1]'}",
      f"--ensemble={own_workdir}",
    ],
    ["report", f"--workdir={own_workdir}", f"--out={tmp_path}/page.html"],
    [f"--config={own_workdir}/config.json", f"--workdir={tmp_path}/new"],
    command(own_root, tmp_path / "new", {"train.init_from": own_workdir}),
  ):
    assert "model.encoder.target='os:makedirs'" in sgcap(*arguments, fails=True)
  with pytest.raises(UserError, match="--trust=os"):
    inference.load(own_workdir)
  assert not made.exists()


def test_trust_lets_a_function_build_the_model(
  sgcap, own_root, own_workdir, tmp_path, monkeypatch
):
  (tmp_path / "maker.py").write_text(
    "from sgcap_jax import models\n"
    "def make(vocab_size, **rest): return models.CombinedCaptioner(vocab_size, **rest)"
  )
  monkeypatch.syspath_prepend(tmp_path)
  runs.edit(
    own_workdir / "config.json", lambda x: x["model"].update(target="maker:make")
  )
  arguments = "caption", f"--workdir={own_workdir}", own_root / "shot0.png"
  assert "--trust=maker" in sgcap(*arguments, fails=True)
  caption = sgcap(*arguments, "--trust=maker")["caption"]
  assert inference.load(own_workdir, trust=["maker"])(arguments[-1]).caption == caption
