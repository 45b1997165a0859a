"""Tables of several rows and seeds, and their statistics."""

import csv
import io
import shutil
import subprocess

import numpy as np
import own_photos
import pytest
import runs
from scipy import stats

from sgcap_jax import UserError, _commands, experiment, main, metrics, training
from sgcap_jax._pipeline import ablation, typesetting

ODD = ["50% of a_b & c", "[x] <b>$1$</b> | #~^\\{", "*starred", "=1+1"]


def test_an_estimate_of_one_axis_is_students():
  values = np.random.default_rng(0).normal(0.3, 1, 7)
  test, estimate = stats.ttest_1samp(values, 0), metrics.estimate(values)
  np.testing.assert_allclose(estimate.interval, test.confidence_interval())
  assert estimate.p == pytest.approx(test.pvalue)
  assert metrics.estimate([2.0]) == (2, None, None)
  assert metrics.estimate([0, 0]) == (0, (0, 0), 1)


@pytest.mark.parametrize("of_seeds, of_images", [(1, 0.1), (0.02, 1), (0.1, 1)])
def test_an_interval_covers_the_choice_of_seeds_and_images(of_seeds, of_images):
  rng, covered = np.random.default_rng(0), []
  for _ in range(1000):
    values = rng.normal(0, of_seeds, (3, 1)) + rng.normal(0, of_images, 100)
    low, high = metrics.estimate(values + rng.normal(0, 0.3, (3, 100))).interval
    covered.append(low < 0 < high)
  assert 0.92 < np.mean(covered) < 0.99


@pytest.fixture
def odd_table():
  cells = [["Model", "CIDEr"], *([name, "1.0 ± 0.1"] for name in ODD)]
  return experiment.Table(ODD[0], cells, ODD[:2], [{"row": x, "gain": -1} for x in ODD])


def test_the_latex_compiles_with_any_names(odd_table, tmp_path):
  if not shutil.which("pdflatex"):
    pytest.skip("needs pdflatex")
  start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
  (tmp_path / "a.tex").write_text(start + odd_table.latex() + r"\end{document}")
  command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
  done = subprocess.run(command, cwd=tmp_path, capture_output=True)
  assert done.returncode == 0, done.stdout


def test_names_stay_text_and_get_folders_of_their_own(odd_table):
  rows = list(csv.reader(io.StringIO(odd_table.csv())))
  assert rows[1:] == [[name, "-1"] for name in (*ODD[:3], "'=1+1")]
  assert "<b>" not in odd_table._repr_html_() + str(odd_table)
  folders = [*map(ablation.folder_name, ["I+G", "I-G", "..", "图", "a/b", "GCN 2"])]
  assert len(set(folders)) == 6 and folders[-1] == "gcn_2"
  assert all(x and not {".", "/"} & set(x) for x in folders)


def test_an_edited_table_is_kept(odd_table, tmp_path):
  typesetting.save(odd_table, tmp_path, "table")
  (tmp_path / "table.tex").write_text("Mine.")
  typesetting.save(odd_table, tmp_path, "table")
  assert [x.read_text() for x in (tmp_path / "earlier").iterdir()] == ["Mine."]
  assert (tmp_path / "table.tex").read_text() == odd_table.latex()


@pytest.mark.parametrize(
  "text, row",
  [
    ("a.py", ("a.py", ("a.py", {}))),
    ("N=5=my files/a.py:x,y", ("N=5", ("my files/a.py:x,y", {}))),
    (
      "no graphs=a.py:i+g --config.a.b=x.json model.prompt=Say it.",
      ("no graphs", ("a.py:i+g", {"a.b": "x.json", "model.prompt": "Say it."})),
    ),
  ],
)
def test_a_row_on_the_command_line(text, row):
  assert _commands.runs._table_row(text) == row


@pytest.mark.parametrize(
  "rows, options, message",
  [
    ({"a": "demo.py", "b": "nowhere.py"}, {}, "b: There is no config"),
    ({"a": "demo.py"}, {"settings": {"model.hiden": 1}}, "hiden is not a config key"),
    ({"a": "demo.py"}, {"settings": {"seed": 1}}, "takes no `seed`"),
    ({"a": "demo.py"}, {"baseline": "b"}, "choose one of: a"),
    ({"a": "demo.py", "A": "demo.py"}, {}, "need other names"),
    ({}, {}, "at least one row"),
  ],
)
def test_a_mistake_is_refused_before_any_training(tmp_path, rows, options, message):
  with pytest.raises(UserError, match=message):
    experiment.table(rows, tmp_path, **options)
  assert not [*tmp_path.iterdir()]


@pytest.mark.usefixtures("lengthy")
def test_a_table_that_was_stopped_goes_on_to_its_runs_figures(
  tmp_path, monkeypatch, capsys
):
  own_photos.write(tmp_path / "photos", count=40)
  settings = own_photos.CHEAP | {"data.root": tmp_path / "photos", "train.max_steps": 6}
  settings |= {"decode.method": "sample"}
  slow = {"train.cross_entropy.learning_rate": 0.002}
  rows, out = {"slow": ("custom.py", slow), "fast": "custom.py"}, tmp_path / "out"
  started, run = [], training.Trainer.run

  def run_twice(*arguments):
    if len(started) == 2:
      raise KeyboardInterrupt
    return started.append(1) or run(*arguments)

  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(training.Trainer, "run", run_twice)
    experiment.table(rows, out, settings, seeds=[0, 1])
  log = (out / "fast/seed0/metrics.jsonl").stat().st_mtime_ns
  table = experiment.table(rows, out, settings, seeds=[0, 1])
  assert (out / "fast/seed0/metrics.jsonl").stat().st_mtime_ns == log

  def ciders(row):
    files = sorted(out.glob(f"{row}/seed*/results/test/per_image.json"))
    return np.array([[image["CIDEr"] for image in runs.read(x)] for x in files])

  figures, means = table.rows[1], ciders("fast").mean(axis=1)
  interval = stats.ttest_1samp(means, 0).confidence_interval()
  np.testing.assert_allclose([figures["CIDEr_low"], figures["CIDEr_high"]], interval)
  assert figures["gain"] == pytest.approx((ciders("fast") - ciders("slow")).mean())
  assert (
    figures["gain"] != 0 and figures["seconds"] > 0 and figures["parameters"] > 1000
  )

  slow_row = "slow=custom.py train.cross_entropy.learning_rate=0.002"
  flags = f"--out={out}", "--seeds=0,1", *runs.flags(settings)
  capsys.readouterr()
  assert main.main(["table", slow_row, "fast=custom.py", *flags]) == 0
  assert capsys.readouterr().out.strip() == str(table).strip()
  assert (out / "table.csv").read_text() == table.csv()
