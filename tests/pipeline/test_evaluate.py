"""A finished run is scored with other data or settings."""

import shutil

import numpy as np
import own_photos
import pytest
import runs
from own_photos import CHEAP, command

from sgcap_jax._pipeline.captioning import evaluate
from sgcap_jax.data import Graph
from sgcap_jax.data._batches.batching import StoredExample


def test_another_data_set_without_splits_is_scored_whole(sgcap, own_workdir, tmp_path):
  own_photos.write(other := tmp_path / "other", "A {} ball.", count=9, first=40)
  place = f"--workdir={own_workdir}", f"--config.data.root={other}"
  scores = sgcap("evaluate", *place, "--split=val")
  assert scores["images"] == 9 and "novel_captions" not in scores
  hashed = sgcap("evaluate", *place, "--split=val", "--config.data.val_fraction=0.22")
  assert hashed["images"] == 2 and "novel_captions" not in hashed


def test_a_run_whose_files_are_gone_reads_its_stores(sgcap, own_root, own_workdir):
  scores = runs.read(own_workdir / "results/test/scores.json")
  moved = own_root.rename(own_root.with_name("elsewhere"))
  try:
    again = sgcap("evaluate", f"--workdir={own_workdir}")
  finally:
    moved.rename(own_root)
  assert again["Bleu_1"] == scores["Bleu_1"] and "changes" not in again


def test_stored_detections_serve_when_the_files_are_gone(sgcap, owl, tmp_path, lengthy):
  own_photos.write(root := tmp_path / "photos")
  settings = CHEAP | owl | {"regions.source": "detr", "train.max_steps": 1}
  scores = sgcap(*command(root, tmp_path / "run", settings))
  shutil.rmtree(root)
  assert sgcap("evaluate", f"--workdir={tmp_path}/run")["Bleu_1"] == scores["Bleu_1"]


@pytest.mark.usefixtures("lengthy")
def test_scoring_a_finished_run_otherwise_keeps_its_results(
  sgcap, own_root, own_workdir
):
  before = runs.contents(own_workdir)
  other = {"decode.beam_size": 2, "evaluate.metrics": "ROUGE_L"}
  scores = sgcap(*command(own_root, own_workdir, CHEAP | other))
  assert scores["decoding"]["beam_size"] == 2 and "ROUGE_L" in scores
  assert before.items() < runs.contents(own_workdir).items()


@pytest.mark.usefixtures("lengthy")
def test_rewritten_vectors_are_scored_again(sgcap, own_root, own_workdir, tmp_path):
  def distance(seed):
    words = ["disc", "lies", "paper", *own_photos.COLOURS]
    rows = np.random.default_rng(seed).normal(size=(len(words), 2))
    file.write_text(
      "".join(f"{w} {x} {y}\n" for w, (x, y) in zip(words, rows, strict=True))
    )
    return sgcap(*command(own_root, own_workdir, CHEAP | settings))["WMD"]

  file = tmp_path / "vectors.txt"
  settings = {
    "evaluate.metrics": "WMD",
    "evaluate.vectors": file,
    "decode.max_length": 4,
  }
  assert distance(0) != distance(1)


def test_a_damaged_last_checkpoint_gives_way_to_the_one_before(sgcap, own_workdir):
  for file in own_workdir.glob("checkpoints/cross_entropy/300/**/d/*"):
    file.write_bytes(file.read_bytes()[:20])
  assert sgcap("evaluate", f"--workdir={own_workdir}")["checkpoint"]["step"] == 280
  assert "300 is damaged" in sgcap.err


def test_a_graphs_person_matches_the_references_people():
  graph = Graph.from_relations(["person", "bench"], [(0, "on", 1)])
  example = StoredExample("1", ["People on a bench."], [], graph, None)
  scores = evaluate._tuple_scores([example])
  assert scores["objects"] == scores["triples"] == {"precision": 1, "recall": 1}
