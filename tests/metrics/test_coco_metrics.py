"""WMD, SPICE, each image's scores, and the paired bootstrap."""

import collections
import itertools
import json
import math
import random

import numpy as np
import pytest
import runs
from scipy import optimize

from sgcap_jax import UserError, metrics
from sgcap_jax._text import english
from sgcap_jax.metrics import _coco, _measures
from sgcap_jax.metrics._measures import Measure

WORDS = [
  "a",
  "the",
  "with",
  "dog",
  "dogs",
  "man",
  "rides",
  "riding",
  "bike",
  "bicycle",
  "red",
]


def invent(seed, images=12):
  rng = random.Random(seed)

  def text():
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))

  references = {i: [text() for _ in range(rng.randint(1, 4))] for i in range(images)}
  return {i: text() for i in references}, references


@pytest.fixture
def files(tmp_path):
  def write(name, value):
    if name == "references":
      rows = [{"image_id": i, "caption": x} for i in value for x in value[i]]
      return f"--references={runs.write(tmp_path / 'c.json', {'annotations': rows})}"
    pairs = value.items() if isinstance(value, dict) else value
    return runs.write(
      tmp_path / name, [{"image_id": i, "caption": x} for i, x in pairs]
    )

  return write


def transport(a, b, vectors):
  """The cheapest plan, as a linear program."""
  a, b = (collections.Counter(w for w in x.split() if w in vectors) for x in (a, b))
  if not (a and b):
    return math.inf
  costs = [math.dist(vectors[u], vectors[v]) for u in a for v in b]
  sums = np.vstack(
    [np.repeat(np.eye(len(a)), len(b), 1), np.tile(np.eye(len(b)), len(a))]
  )
  masses = [n / side.total() for side in (a, b) for n in side.values()]
  return optimize.linprog(costs, A_eq=sums, b_eq=masses).fun


@pytest.mark.parametrize("seed", range(3))
def test_wmd_agrees_with_a_linear_program(tmp_path, no_java, seed):
  results, references = invent(seed, 30)
  results[0], results[1] = "with a red", references[1][0]
  rng = np.random.default_rng(seed)
  vectors = {word: rng.normal(0, 0.7, 5).round(4) for word in WORDS if word != "red"}
  lines = (f"{word} {' '.join(map(str, row))}\n" for word, row in vectors.items())
  (file := tmp_path / "glove.txt").write_text("".join(lines))
  found = metrics.score_captions(
    results, references, ["wmd"], vectors=file, per_image=True
  )
  content = {word: vectors[word] for word in WORDS[3:-1]}
  expected = [
    max(math.exp(-transport(results[i], x, content)) for x in references[i])
    for i in results
  ]
  assert [x["WMD"] for x in found["per_image"].values()] == pytest.approx(
    expected, 1e-5
  )
  assert found["WMD"] == pytest.approx(np.mean(expected), 1e-5)
  assert expected[0] == 0 and len(english.STOP_WORDS) == 153


def test_without_their_files_wmd_and_spice_say_what_they_need(sgcap, files, tmp_path):
  results, references = invent(0)
  flags = f"--results={files('r.json', results)}", files("references", references)
  found = sgcap(
    "score", *flags, "--metrics=WMD,SPICE,CIDEr", f"--spice_jars={tmp_path}"
  )
  assert "--vectors" in found["unavailable"]["WMD"] and "CIDEr" in found
  assert "stanford-corenlp:3.6.0" in found["unavailable"]["SPICE"]
  assert "is not a file" in sgcap("score", *flags, "--vectors=nothing", fails=True)


def test_a_failed_fetch_leaves_no_jar(tmp_path, no_java):
  with pytest.raises(UserError, match="Install Maven"):
    metrics.fetch_spice(tmp_path / "jars")
  (tmp_path / "mvn").write_text(
    "#!/bin/sh\necho half > stanford-corenlp-3.6.0.jar\nexit 1\n"
  )
  (tmp_path / "mvn").chmod(0o755)
  with pytest.raises(UserError, match="could not fetch"):
    metrics.fetch_spice(tmp_path / "jars")
  assert _measures.missing(tmp_path / "jars") == list(_measures.SPICE_JARS)


def test_only_missing_jars_are_fetched(tmp_path, no_java):
  first, *others = _measures.SPICE_JARS.values()
  (folder := tmp_path / "jars").mkdir()
  for name in others:
    (folder / name).touch()
  (tmp_path / "mvn").write_text(f'#!/bin/sh\necho "$@" > {first}\n')
  (tmp_path / "mvn").chmod(0o755)
  assert metrics.fetch_spice(str(folder)) == folder.resolve()
  assert "stanford-corenlp:3.6.0 " in (folder / first).read_text()
  assert {x.name for x in folder.iterdir()} == {first, *others}


def test_a_bad_file_costs_one_metric_and_a_bug_is_raised(
  tmp_path, monkeypatch, no_java
):
  (file := tmp_path / "vectors.txt").write_text("dog 1 2\nman 3\n")
  found = metrics.score_captions(*invent(0), "WMD,CIDEr", vectors=file)
  assert "Cannot read" in found["unavailable"]["WMD"] and found["CIDEr"] > 0
  monkeypatch.setattr(_measures, "cider", lambda *_: 1 / 0)
  with pytest.raises(ZeroDivisionError):
    metrics.score_captions(*invent(0), "CIDEr")


def test_the_public_names_of_metrics_and_scores(no_java):
  names = metrics.metric_names("bleu_4, CIDEr-D,rouge,BLEU")
  assert names == ["Bleu", "CIDEr", "ROUGE_L"]
  found = metrics.score_captions(*invent(0), names)
  assert set(metrics.SCORES) - found.keys() == {"METEOR", "SPICE", "WMD"}


@pytest.mark.usefixtures("lengthy")
def test_spice_is_the_f_score_of_tuples(spice):
  results = {"x": "A red car.", "y": "", 7: "A dog."}
  references = {"x": ["A red car."], "y": ["A cat."], 7: ["A brown dog.", "A dog."]}
  found = metrics.score_captions(results, references, ["SPICE"], per_image=True)
  # (dog) is right, and recalls one of (dog) and (dog, brown).
  assert [x["SPICE"] for x in found["per_image"].values()] == pytest.approx(
    [1, 0, 2 / 3]
  )


@runs.exhaustive
def test_spice_is_the_published_one(sgcap, real_data, spice, slow):
  folder = real_data / "metric_checks/fakecap"
  flags = [
    f"--results={folder}/captions_val2014_fakecap_results.json",
    "--metrics=SPICE",
  ]
  found = sgcap("score", *flags, f"--references={folder}/captions_val2014.json")
  assert round(found["SPICE"], 3) == 0.133


def test_each_images_scores_and_the_style_of_all(sgcap, files, tmp_path, no_java):
  references = {
    1: ["a man riding a bike", "a man rides a red bike"],
    2: ["a dog on a sofa", "the dog sleeps"],
  }
  results = files("r.json", {2: "dog dog", 1: "a man riding a red bike"})
  flags = f"--results={results}", files("references", references)
  sgcap("score", *flags, f"--per_image={tmp_path}/each.json")
  found = [
    [x["image_id"], x["CIDEr"], x["ROUGE_L"]] for x in runs.read(tmp_path / "each.json")
  ]
  np.testing.assert_allclose(
    found, [[2, 0.67431, 0.386076], [1, 5.109566, 0.924242]], 1e-5
  )
  assert "write over" in sgcap("score", *flags, f"--per_image={results}", fails=True)

  texts = dict(
    enumerate(["A dog with a!", "a dog with a", "", "The man on a.", "A man sits."])
  )
  found = metrics.score_captions(texts, dict.fromkeys(texts, ("a dog",)), ["Bleu"])
  style = [found[key] for key in ("dangling", "distinct_captions", "distinct_words")]
  assert style == [0.6, 0.8, 8]


@pytest.mark.usefixtures("lengthy")
def test_counts_give_the_score_of_a_resample(java):
  """So the bootstrap sees what pycocoevalcap would say of each resampled corpus."""
  results, references = invent(1, 40)
  results[0], results[1] = references[0][0], ""
  drawn = [0, 0, 1, *random.Random(0).choices(range(40), k=37)]
  names = ["Bleu", "METEOR", "ROUGE_L"]
  other = dict.fromkeys(results, "a dog")
  resample = (dict(enumerate(map(x.get, drawn))) for x in (results, references))
  with _measures.meteor_started():
    _, whole = _coco.measure([other, results], references, names, None, None)
    expected = metrics.score_captions(*resample, names)
  for measure in map(whole.measures.get, names):
    for name, score in measure.from_totals(measure.counts[drawn].sum(axis=0)).items():
      assert score == pytest.approx(expected[name], 1e-9)
    for name, scores in measure.from_totals(measure.counts).items():
      assert scores == pytest.approx(measure.per_image[name], 1e-9)


def test_the_bootstrap_agrees_with_every_possible_resample():
  gaps = np.array([0.9, -0.35, 0.5, 0.11, -0.23, 0.77])
  a, b = Measure.mean("m", 1 + gaps), Measure.mean("m", np.ones(6))
  every = np.mean(list(itertools.product(gaps, repeat=6)), axis=1)
  found = _coco.bootstrap(a, b, seed=0)["m"]
  assert found["interval"] == pytest.approx(
    np.quantile(every, [0.025, 0.975]), abs=0.02
  )
  assert found["p"] == pytest.approx(2 * np.mean(every <= 0), abs=0.02)
  assert (found["difference"], found["better"]) == (pytest.approx(gaps.mean()), None)


def test_a_file_does_not_differ_from_itself_in_any_order(sgcap, files, no_java):
  results, references = invent(2)
  a, b = files("a.json", results), files("b.json", reversed(results.items()))
  found = sgcap("compare", a, b, files("references", references))
  for name in ("Bleu_1", "Bleu_4", "ROUGE_L", "CIDEr"):
    assert [found[name][x] for x in ("difference", "interval", "p")] == [0, [0, 0], 1]
  assert list(found["unavailable"]) == ["METEOR"]

  copied = files("b.json", {i: references[i][0] for i in results})
  found = sgcap("compare", a, copied, files("references", references))["CIDEr"]
  assert found["better"] == "b" and found["difference"] == found["a"] - found["b"] < 0


@pytest.mark.parametrize(
  ("a", "b", "message"),
  [
    ([0, 1, 2], [0, 1], "Only the first has images 2"),
    ([0, 1], [0, 3, 1], "Only the second has images 3"),
    ([0, 1], [0, 1, 1], "b.json, entry 2 is a second caption"),
    ([0, 99], [0, 99], "no references for images 99"),
    ([0, 1], [], "b.json should hold a non-empty"),
    ([0], [0], "more than one image"),
  ],
)
def test_compare_refuses(sgcap, files, a, b, message):
  paths = [
    files(name, [(i, "a dog") for i in x]) for name, x in (("a.json", a), ("b.json", b))
  ]
  references = files("references", invent(0)[1])
  assert message in sgcap("compare", *paths, references, fails=True)
  assert "two results files" in sgcap("compare", paths[0], references, fails=True)


@runs.exhaustive
def test_er_san_is_better_than_sg2caps(sgcap, real_data, java):
  folder = real_data / "metric_checks/karpathy_test"
  paths = (folder / f"{name}_vis.json" for name in ("er_san", "sg2caps"))
  flags = f"--references={folder}/captions_val2014.json", "--metrics=Bleu,CIDEr"
  found = sgcap("compare", *paths, *flags)
  for name, gap in {"CIDEr": 1.3497 - 1.0470, "Bleu_4": 0.4173 - 0.3208}.items():
    low, high = found[name]["interval"]
    assert 0 < low < gap < high and found[name]["p"] < 0.001, json.dumps(found)
    assert found[name]["difference"] == pytest.approx(gap, abs=2e-4)
