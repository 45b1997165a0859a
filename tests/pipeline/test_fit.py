"""Weights are refused for inputs that they do not fit, before any feature is made."""

import shlex

import own_photos
import pytest
import runs
from own_photos import CHEAP, command

from sgcap_jax import UserError, experiment
from sgcap_jax.data._store.store import Store


@pytest.fixture
def no_extraction(monkeypatch):
  write = Store.write

  def captions_only(self, *arguments, **options):
    assert "sgcap_captions" in str(self.path)
    write(self, *arguments, **options)

  monkeypatch.setattr(Store, "write", captions_only)


@pytest.mark.parametrize("how", ["resume", "init_from", "evaluate"])
def test_other_features_are_refused_at_once_with_the_flags_to_give(
  sgcap, own_root, own_workdir, tmp_path, no_extraction, how
):
  other = {"regions.image_size": 64}
  arguments = {
    "resume": command(own_root, own_workdir, CHEAP | other),
    "init_from": command(
      own_root, tmp_path / "new", other | {"train.init_from": own_workdir}
    ),
    "evaluate": ["evaluate", f"--workdir={own_workdir}", *runs.flags(other)],
  }[how]
  own_settings = shlex.quote(f"--config={own_workdir / 'config.json'}")
  advice = own_settings if how == "resume" else "--config.regions.image_size=32\n"
  assert f"give {advice}" in sgcap(*arguments, fails=True)


def test_other_sizes_and_captions_are_refused_before_any_feature(
  sgcap, own_workdir, tmp_path, no_extraction
):
  own_photos.write(other := tmp_path / "other", first=20)
  settings = {"train.init_from": own_workdir, "model.hidden": 12}
  error = sgcap(*command(other, tmp_path / "new", settings), fails=True)
  assert error.endswith("give --config.model.hidden=32\n")
  assert "changed: captions.csv" in sgcap(*command(other, own_workdir), fails=True)


@pytest.mark.usefixtures("lengthy")
def test_a_run_with_an_edited_vocabulary_does_not_open(own_workdir):
  lists = runs.read(file := own_workdir / "vocabulary.json")
  runs.write(file, lists | {"words": lists["words"][::-1]})
  with pytest.raises(UserError, match=r"vocabulary\.json is not what"):
    experiment.open(own_workdir)
