"""A finished run: what it holds, and what later commands do with it."""

import shutil

import numpy as np
import pytest
import runs
from runs import command

from sgcap_jax import decoding, main
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.config.sections import CaptionerSettings, Sources
from sgcap_jax._pipeline.prepare.prepare import prepare
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.workdir import STAGES, Workdir
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax.data._datasets import scenes


@pytest.fixture(scope="module")
def compiled():
  """The names of the programs that were compiled, or fetched from the cache."""
  return []


@pytest.fixture(scope="module")
def finished(tmp_path_factory, compiled):
  folder = tmp_path_factory.mktemp("run")
  with runs.noting_programs(compiled):
    assert main.main(command(folder)) == 0
  return folder


@pytest.fixture
def workdir(finished, tmp_path):
  return shutil.copytree(finished, tmp_path / "moved run")


@pytest.fixture
def root(tmp_path):
  """The run's scenes, as a user's own data set."""
  return scenes.write(tmp_path, runs.TINY["data.scenes"], 0)


def test_a_run_compiles_each_step_once(finished, compiled):
  """Each stage's update and validation, and one search for both splits."""
  assert compiled.count("jit(per_device)") == 5


def edit_captions(root, old, new):
  file = root / "annotations" / "captions_train2014.json"
  file.write_text(file.read_text().replace(old, new))
  return {"data.source": "coco", "data.root": root}


def test_the_scores_are_those_of_the_captions_and_the_best_checkpoint(
  sgcap, finished, root
):
  results = finished / "results" / "test"
  stored = runs.read(results / "scores.json")
  again = sgcap(
    "score",
    f"--results={results / 'captions.json'}",
    f"--references={root / 'annotations' / 'captions_train2014.json'}",
    "--metrics=CIDEr",
  )
  assert again.items() <= stored.items()
  assert (stored["split"], stored["decoding"]["beam_size"]) == ("test", 3)
  validated = [
    s for stage in STAGES for s in runs.logged(finished, "validation_score", stage)
  ]
  assert stored["checkpoint"]["validation_score"] == max(validated) > 0


def test_validation_is_the_cider_of_greedy_captions(sgcap, workdir):
  flags = "--split=val", "--config.decode.method=greedy", "--config.decode.min_length=0"
  scores = sgcap("evaluate", f"--workdir={workdir}", *flags)
  expected = scores["checkpoint"]["validation_score"]
  assert scores["CIDEr"] == pytest.approx(expected, abs=1e-5)


def test_run_again_it_does_nothing(sgcap, workdir):
  before = runs.contents(workdir)
  assert sgcap(*command(workdir)) == runs.read(workdir / "results/test/scores.json")
  assert runs.contents(workdir) == before


@pytest.mark.usefixtures("lengthy")
def test_a_run_stopped_in_each_stage_ends_the_same(
  sgcap, finished, tmp_path, monkeypatch, caplog
):
  save = Checkpoints.save

  def save_and_stop(self, state):
    save(self, state)
    if state.step == 5:
      raise KeyboardInterrupt

  monkeypatch.setattr(Checkpoints, "save", save_and_stop)
  arguments = command(tmp_path, {"train.checkpoint_every": 5})
  assert [main.main(arguments) for _ in range(3)] == [130, 130, 0]
  assert [r.getMessage() for r in caplog.records if r.name == "absl"] == []
  for stage in STAGES:
    expected = runs.logged(finished, "loss", stage)
    assert runs.logged(tmp_path, "loss", stage) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
  "method", [pytest.param("beam", marks=runs.exhaustive), "sample"]
)
@pytest.mark.usefixtures("lengthy")
def test_the_batch_size_of_evaluation_changes_no_caption(sgcap, workdir, method):
  def captions(batch_size):
    settings = {"evaluate.batch_size": batch_size, "decode.method": method}
    sgcap("evaluate", f"--workdir={workdir}", *runs.flags(settings))
    (file,) = workdir.glob("results/test*/captions.json")
    return runs.read(file)

  shutil.rmtree(workdir / "results")
  assert captions(3) == captions(128)


def test_other_settings_get_a_folder_of_their_own(sgcap, workdir):
  before = runs.contents(workdir)
  scores = sgcap("evaluate", f"--workdir={workdir}", "--config.decode.beam_size=2")
  assert scores["changes"] == ["decode.beam_size was 3 and is 2"]
  assert before.items() < runs.contents(workdir).items()


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--split=dev", "choose one of: train, val, test"),
    ("--config.model.hidden=4", "model.hidden was 16 and is 4"),
    ("--config.regions.image_size=48", "trained on other features"),
  ],
)
def test_evaluate_refuses_what_the_weights_cannot_do(sgcap, workdir, flag, message):
  assert message in sgcap("evaluate", f"--workdir={workdir}", flag, fails=True)


def test_other_settings_or_data_are_refused_and_nothing_is_lost(sgcap, workdir, root):
  settings = {"data.source": "coco", "data.root": root}
  config = workdir / "config.json"
  config.write_text(
    config.read_text().replace('"source": "scenes"', '"source": "coco"')
  )
  before = runs.contents(workdir)
  error = sgcap(*command(workdir, settings | {"seed": 1}), fails=True)
  assert "seed was 0 and is 1" in error
  error = sgcap(*command(workdir, edit_captions(root, "picture", "photo")), fails=True)
  assert "captions: changed: captions_train2014.json" in error
  assert runs.contents(workdir) == before


@pytest.mark.usefixtures("lengthy")
def test_the_latest_stage_may_be_lengthened_and_no_other(sgcap, finished, workdir):
  for key, epochs in (("cross_entropy", 4), ("self_critical", 0.5)):
    error = sgcap(*command(workdir, {f"train.{key}.epochs": epochs}), fails=True)
    assert f"train.{key}.epochs was" in error
  sgcap(*command(workdir, {"train.self_critical.epochs": 2}))
  short, long = (runs.logged(x, "loss", "self_critical") for x in (finished, workdir))
  assert long[: len(short)] == short and len(long) > len(short)


@pytest.mark.parametrize(("rate", "diverges"), [(3, False), (1e38, True)])
@pytest.mark.usefixtures("lengthy")
def test_a_bad_self_critical_stage_leaves_the_best_alone(
  sgcap, workdir, rate, diverges
):
  best = Workdir(workdir).best(["cross_entropy"])
  shutil.rmtree(workdir / "checkpoints" / "self_critical")
  settings = {"train.self_critical.learning_rate": rate}
  said = sgcap(*command(workdir, settings), fails=diverges)
  if diverges:
    assert "Training diverged" in said
  else:
    scores = runs.logged(workdir, "validation_score", "self_critical")
    assert max(scores) < best.validation_score
  assert sgcap("evaluate", f"--workdir={workdir}")["checkpoint"] == best._asdict()


def test_a_run_on_imported_graphs_refuses_a_bare_photograph(sgcap, finished, root):
  error = sgcap("caption", f"--workdir={finished}", root / "images", fails=True)
  assert "trained on graphs imported from files" in error


def test_a_newer_format_is_refused(sgcap, workdir):
  (workdir / "data.json").write_text('{"format_version": 99}')
  assert "Upgrade" in sgcap("evaluate", f"--workdir={workdir}", fails=True)


@pytest.mark.usefixtures("lengthy")
def test_init_from_adds_words_and_labels_and_changes_no_logit(finished, root):
  settings = edit_captions(root, " a ", " one small ") | {"train.init_from": finished}
  graphs = root / "scene_graphs.json"
  graphs.write_text(graphs.read_text().replace("above", "over"))
  config, parent = runs.tiny_config(settings), Workdir(finished)
  prepared, old = prepare(Sources.of(config)), parent.lexicon()
  new = Lexicon.fit(prepared.splits, Sources.of(config), old)
  assert new.words.words == (*old.words.words, "one", "small")
  assert new.labels.words == (*old.labels.words, "over")

  def logits(lexicon, params, vectors):
    assembly = Assembly(prepared, lexicon, CaptionerSettings.read(config))
    batch = assembly.batches("train").load(np.arange(8))
    encoded = assembly.captioning.encode(params, vectors, batch)
    return decoding.teacher_forced_logits(*encoded, np.full((8, 1, 3), 5))

  vectors = old.label_vectors()
  before = logits(old, parent.params(parent.best()), vectors)
  grown = Assembly(prepared, new, CaptionerSettings.read(config)).first_params()
  after = logits(new, grown, np.vstack([vectors, vectors[decoding.UNK]]))
  np.testing.assert_allclose(after[..., :-2], before, atol=1e-5)
  np.testing.assert_allclose(after[..., -1], before.mean(-1) - np.log(2) - 3, atol=1e-5)


@pytest.mark.usefixtures("lengthy")
def test_a_stage_with_no_whole_checkpoint_starts_again(sgcap, finished, workdir):
  (notes,) = workdir.glob("checkpoints/self_critical/*/_CHECKPOINT_METADATA")
  notes.write_text("")
  found = sgcap("evaluate", f"--workdir={workdir}")["checkpoint"]
  assert found["stage"] == "cross_entropy" and "is passed over" in sgcap.err
  assert sgcap(*command(workdir)) == runs.read(finished / "results/test/scores.json")
  assert list(workdir.glob("checkpoints/self_critical/*.damaged-*"))
