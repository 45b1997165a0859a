"""The benchmark runs, and counts correctly. Nothing here depends on a timing."""

import collections
import json
import os
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import runs
from benchmarks import (
  commands,
  flops,
  generated_coco,
  generated_vision,
  phases,
  sizes,
  synthetic,
  updown,
)
from etils.epath import Path
from PIL import Image

from sgcap_jax import data
from sgcap_jax._pipeline.sources.owl_boxes import boxes_from_record
from sgcap_jax._pipeline.sources.source import Inputs
from sgcap_jax._text.vocabulary import NUM_SPECIAL
from sgcap_jax.data._datasets import scenes

_WITHOUT_LARGE_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["gensim", "pycocoevalcap", "h5py", "torch"]))
sys.path.insert(0, "tools")
runpy.run_path("tools/benchmark.py", run_name="__main__")
"""


def benchmark(*command):
  options = ["--tiny", "--rounds=1", "--json"]
  ran = subprocess.run([sys.executable, *command, *options], capture_output=True)
  assert ran.returncode == 0, ran.stderr.decode()
  return json.loads(ran.stdout)


@pytest.mark.usefixtures("lengthy")
def test_every_kind_of_workload_runs_without_the_large_packages():
  names = (
    "xe_2,scst_4,beam,reward,input,resident,combined,parser,grid_32,transformer_beam_2"
  )
  found = benchmark(
    "-c", _WITHOUT_LARGE_PACKAGES, f"--only={names}", "--no-skip-padding"
  )
  assert ",".join(found["workloads"]) == names
  assert found["ratios"] == {}
  # At this size, dropout makes the samples' lengths vary widely.
  for name, slack in {"xe_2": 2, "beam": 2, "scst_4": 4}.items():
    assert found["workloads"][name]["words"] == pytest.approx(10.4, abs=slack)


@pytest.mark.usefixtures("lengthy")
@runs.exhaustive
def test_whole_commands_are_timed_and_split_into_phases(tmp_path):
  coco = f"--commands={scenes.write(Path(tmp_path), 40, 0)}"
  timed = benchmark(
    "tools/benchmark.py", coco, "--only=train_finished,caption_first,page"
  )
  (finished,), (caption,), (page,) = timed.values()
  assert page.keys() == {"seconds", "next_photo"}
  assert finished["tracing"] == finished["compiling"] == finished["arithmetic"] == 0
  assert min(caption[name] for name in ("imports", "loading", "tracing")) > 0
  assert sum(caption[name] for name in phases.PHASES) <= caption["seconds"]


def test_an_epoch_lies_between_a_stages_last_two_validations():
  log = [
    (5.0, "cross_entropy, step 10: validation score 0.1000, best 0.1000."),
    (7.0, "cross_entropy, step 20: validation score 0.2000, best 0.2000."),
    (10.0, "cross_entropy, step 30: validation score 0.1500, best 0.2000."),
    (11.0, "cross_entropy took 11 s."),
    (20.0, "self_critical, step 10: validation score 0.3000, best 0.3000."),
  ]
  assert commands.last_epochs(log) == {"cross_entropy_epoch": 3.0}


def test_the_rehearsals_data_have_cocos_shares_and_state_triples(tmp_path):
  generated_coco.write(tmp_path, 246)  # A 500th of COCO.
  images = json.loads((tmp_path / "dataset_coco.json").read_text())["images"]
  splits = collections.Counter(x["split"] for x in images)
  assert splits == {"train": 165, "restval": 61, "val": 10, "test": 10}
  captions = [x["raw"] for image in images for x in image["sentences"]]
  assert len(captions) == 5 * 246 + 1
  assert np.mean([3 in map(len, data.caption_tuples(x)) for x in captions]) > 0.95


def test_the_rehearsals_detector_finds_the_nouns_of_the_captions(tmp_path):
  generated_coco.write(tmp_path, 1)
  (image,) = json.loads((tmp_path / "dataset_coco.json").read_text())["images"]
  pixels = np.asarray(Image.open(tmp_path / image["filepath"] / image["filename"]))
  source = types.SimpleNamespace(settings={"count": 100, "width": 512})
  (record,) = generated_vision.detections(source, [Inputs(pixels, None)])
  words = {word for x in image["sentences"] for word in x["tokens"]}
  stated = sorted(words.intersection(generated_coco.NOUNS))
  queries = generated_vision.queries(source, [*stated, "dog"])
  best = boxes_from_record(record).logits(queries).max(axis=0)
  assert len(stated) >= 3 and best[:-1].min() > 0 and best[-1] < -5


def test_the_peer_computes_what_we_do():
  if not (folder := os.environ.get("SGCAP_TEST_PEER")):
    pytest.skip("needs the peer: set SGCAP_TEST_PEER (see docs/development.md)")
  found = benchmark("tools/benchmark.py", f"--peer={folder}", "--only=xe_2,beam,reward")
  assert list(found["ratios"]) == ["xe_2", "beam", "reward"]
  assert found["workloads"]["xe_2"]["loss_difference"] < 1e-4
  assert found["workloads"]["beam"]["same_captions"] == 1
  assert found["workloads"]["reward"]["reward_difference"] < 1e-5


def test_the_count_of_operations_is_that_of_the_equations():
  s = sizes.TINY
  image = jax.tree.map(lambda x: x[0], synthetic.regions(s, 1))
  found = flops.of_captioner(updown.model(s), updown.weights(s), image, None)
  h, projections = s.hidden, (s.regions + 1) * s.features * s.hidden
  after = s.regions * h * s.attention + 4 * h * h
  terms = {
    "encode": projections + after,
    "backward": 2 * projections + 3 * after,
    "embed": 4 * h * h,
    "step": (2 + 3) * h * 4 * h + h * s.attention,  # So few regions need no matmul.
    "readout": h * s.words,
  }
  assert found == {name: 2 * count for name, count in terms.items()}
  x, kernel = np.ones((1, 3, 6, 6), "f"), np.ones((5, 3, 2, 2), "f")
  convolution = flops.count(lambda: jax.lax.conv(x, kernel, (2, 2), "VALID"))
  assert convolution == 2 * (3 * 3 * 5) * (2 * 2 * 3)


def test_captions_are_as_long_as_cocos():
  words = np.sum(synthetic.captions(sizes.Sizes(), 10) >= NUM_SPECIAL, axis=-1)
  assert (words.min(), words.mean(), words.max()) == (
    8,
    pytest.approx(10.4, abs=0.1),
    16,
  )
