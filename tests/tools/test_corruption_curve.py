"""The tool that scores a run on ever more corrupted graphs."""

import json

import corruption
import numpy as np
import pytest
import runs
from charts import vertices


def test_the_corruption_curve(sgcap, coco_run, tmp_path, capsys, no_java):
  before = runs.contents(coco_run / "results/test")
  flags = [f"--workdir={coco_run}", f"--out={tmp_path}/curve.svg", "--split=train"]
  corruption.main([*flags, "--kinds=shuffle,drop", "--rates=1,0.5"])
  curves = json.loads(capsys.readouterr().out)
  rates, scores = zip(*curves["shuffle"], strict=True)
  assert rates == (0, 0.5, 1) and len(set(scores)) == 3
  half = sgcap("evaluate", *flags[::2], "--config.graphs.corrupt.shuffle=0.5")
  assert half["CIDEr"] == scores[1]
  assert curves["drop"][0] == curves["shuffle"][0]
  heights = vertices((tmp_path / "curve.svg").read_bytes(), "line-0")[:, 1]
  assert np.corrcoef(heights, scores)[0, 1] == pytest.approx(-1, abs=1e-3)
  assert runs.contents(coco_run / "results/test") == before
