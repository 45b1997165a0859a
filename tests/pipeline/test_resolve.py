"""The settings that are chosen to suit the data and the devices."""

import own_photos
import pytest
import runs

from sgcap_jax import experiment
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.prepare import resolve


@pytest.mark.parametrize(
  ("lengths", "least"),
  [([1, 9], 1), ([2, 9], 2), ([11, 12], 5), ([1] + [8] * 200, 4), ([90], 8)],
)
def test_captions_are_at_least_half_as_long_as_the_shortest(lengths, least):
  config = configs.from_file("configs/coco.py")
  fitted = resolve.with_min_length(config, ["word " * count for count in lengths])
  assert fitted.decode.min_length == least


def test_a_run_stores_the_least_length_of_its_captions(own_workdir):
  assert (
    runs.read(own_workdir / "results/test/scores.json")["decoding"]["min_length"] == 3
  )


@pytest.mark.parametrize(
  ("caption", "schedule"),
  [("A {} disc.", (5e-4, 30)), (own_photos.RUSSIAN, (2e-3, 150))],
)
def test_fine_tuning_is_gentle_if_the_words_are_known(
  own_workdir, tmp_path, caption, schedule
):
  own_photos.write(root := tmp_path / "other", caption)
  config = experiment.load_config(
    "custom.py", {"train.init_from": own_workdir, "data.root": root}
  )
  stage = resolve.fitted(config).train.cross_entropy
  assert (stage.learning_rate, stage.epochs) == schedule


@pytest.mark.parametrize(("hidden", "rate"), [(128, 5e-3), (256, 2e-3)])
def test_a_narrow_model_learns_at_a_higher_rate(tmp_path, hidden, rate):
  own_photos.write(tmp_path)
  settings = {"data.root": tmp_path, "model.hidden": hidden}
  config = resolve.fitted(experiment.load_config("custom.py", settings))
  assert config.train.cross_entropy.learning_rate == rate


@pytest.mark.parametrize(
  ("batch_size", "devices", "platform", "settings", "pieces"),
  [
    (64, 1, "cpu", {}, 4),
    (64, 2, "cpu", {}, 2),
    (64, 8, "cpu", {}, 1),
    (51, 1, "cpu", {}, 3),
    (53, 1, "cpu", {}, 1),
    (16, 1, "cpu", {}, 1),
    (64, 1, "gpu", {}, 1),
    (64, 1, "cpu", {"train.accumulate": 1}, 1),
    (64, 1, "gpu", {"train.accumulate": 8}, 8),
  ],
)
def test_a_cpu_takes_a_large_batch_in_pieces(
  batch_size, devices, platform, settings, pieces
):
  settings = settings | {"train.batch_size": batch_size}
  config = configs.override(configs.from_file("configs/coco.py"), settings)
  assert resolve.for_devices(config, devices, platform).train.accumulate == pieces


def test_batches_are_the_same_on_any_devices():
  config = configs.from_file("configs/li2019.py")
  for devices in (1, 4, 16):
    fitted = resolve.for_devices(config, devices, "tpu")
    assert (fitted.train.batch_size, fitted.parser.train.batch_size) == (13, 2)


@pytest.mark.parametrize(
  ("photos", "settings", "epochs"),
  [
    (12, {}, 0),
    (280, {}, 2),
    (12, {"graphs.source": "none"}, 2),
    (12, {"model.copies": False}, 2),
    (12, {"train.cross_entropy.epochs": 0}, 2),
    (12, {"train.self_critical.epochs": 3}, 3),
  ],
)
def test_a_model_that_copies_has_no_self_critical_stage_on_few_images(
  tmp_path, photos, settings, epochs
):
  own_photos.write(tmp_path, count=photos)
  config = experiment.load_config("custom.py", {"data.root": tmp_path} | settings)
  assert resolve.fitted(config).train.self_critical.epochs == epochs
