"""A finished run is scored with other data or settings."""

import numpy as np
import own_photos
import pytest
import runs
from own_photos import CHEAP, command


def test_another_data_set_without_splits_is_scored_whole(sgcap, own_workdir, tmp_path):
  own_photos.write(other := tmp_path / "other", "A {} ball.", count=9, first=40)
  place = f"--workdir={own_workdir}", f"--config.data.root={other}"
  scores = sgcap("evaluate", *place, "--split=val")
  assert scores["images"] == 9 and "novel_captions" not in scores
  hashed = sgcap("evaluate", *place, "--split=val", "--config.data.val_fraction=0.22")
  assert hashed["images"] == 2


def test_a_run_whose_files_are_gone_reads_its_stores(sgcap, own_root, own_workdir):
  scores = runs.read(own_workdir / "results/test/scores.json")
  moved = own_root.rename(own_root.with_name("elsewhere"))
  try:
    again = sgcap("evaluate", f"--workdir={own_workdir}")
  finally:
    moved.rename(own_root)
  assert again["Bleu_1"] == scores["Bleu_1"] and "changes" not in again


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
