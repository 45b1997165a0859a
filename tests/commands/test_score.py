"""The `score` command."""

import json

import pytest

from sgcap_jax import UserError, metrics, tokenizers
from sgcap_jax.metrics import _measures

RESULTS = {1: "A man riding a red bike.", 2: "Dog, dog!"}
REFERENCES = {
  1: ["a man riding a bike", "a man rides a red bike"],
  2: ["a dog on a sofa", "The dog sleeps."],
}
NAMES = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr")
KNOWN = (0.772185, 0.753575, 0.721676, 0.576640, 0.655159, 2.891938)
# From pycocoevalcap 1.2 with its own tokeniser wrapper.
MEASURED = {
  "fakecap/captions_val2014_fakecap_results.json": (5794, 4044, 2785, 1908, 3963, 5998),
  "karpathy_test/sg2caps_vis.json": (7507, 5840, 4358, 3208, 5486, 10470),
  "karpathy_test/er_san_vis.json": (8207, 6750, 5355, 4173, 6038, 13497),
}
WITHOUT_METEOR = "--metrics=Bleu,ROUGE_L,CIDEr"


@pytest.fixture
def score(sgcap, tmp_path):
  def run(results, *flags, encoding="utf-8", **options):
    if isinstance(results, dict):
      results = [{"image_id": i, "caption": text} for i, text in results.items()]
    text = results if isinstance(results, str) else json.dumps(results)
    (tmp_path / "r.json").write_text(text, encoding)
    truths = [{"image_id": i, "caption": c} for i in REFERENCES for c in REFERENCES[i]]
    (tmp_path / "c.json").write_text(json.dumps({"annotations": truths}))
    files = f"--results={tmp_path}/r.json", f"--references={tmp_path}/c.json"
    return sgcap("score", *files, *flags, **options)

  return run


def assert_known(scores):
  assert [scores[name] for name in NAMES] == pytest.approx(KNOWN, abs=1e-6)


def test_without_java_meteor_is_unavailable_and_the_rest_is_right(score, no_java):
  scores = score(RESULTS)
  assert_known(scores)
  assert (scores["tokenizer"], scores["images"]) == ("python", 2)
  assert "METEOR" not in scores
  assert "Java" in scores["unavailable"]["METEOR"]


@pytest.mark.filterwarnings("error")
def test_a_broken_java_costs_only_meteor(score, no_java, tmp_path):
  (tmp_path / "java").write_text("#!/bin/sh\necho no runtime >&2\nexit 1\n")
  (tmp_path / "java").chmod(0o755)
  scores = score(RESULTS)
  assert_known(scores)
  assert (scores["tokenizer"], list(scores["unavailable"])) == ("python", ["METEOR"])


@pytest.mark.parametrize("line_break", ["\n", "\r", "\v", "\f", "\x85", "\u2028"])
def test_a_line_break_shifts_no_caption(score, java, line_break):
  scores = score(RESULTS | {1: RESULTS[1].replace(" ", line_break)}, WITHOUT_METEOR)
  assert_known(scores)
  assert scores["tokenizer"] == "official"


@pytest.mark.usefixtures("lengthy")
def test_bars_split_no_caption(score, java):
  barred, spaced = (RESULTS | {1: f"A man {x} riding"} for x in ("|||", "| | |"))
  with _measures.meteor_started():
    found = score(barred)
    assert found == score(spaced) and found["METEOR"] > 0


def test_an_empty_last_caption_keeps_its_place(java):
  scores = metrics.score_captions(RESULTS | {2: ""}, REFERENCES, ["CIDEr"])
  assert scores["tokenizer"] == "official"
  assert scores["CIDEr"] == pytest.approx(5.109566 / 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings_and_spellings_of_ids_change_nothing(score, no_java, encoding):
  assert_known(score({"0002": RESULTS[2], 1.0: RESULTS[1]}, encoding=encoding))


@pytest.mark.parametrize(
  ("results", "message"),
  [
    ({1: "a", 3: "b"}, "no references for images 3"),
    ({1: "a", "1": "b"}, "entry 1 is a second caption for image 1"),
    ({1: None}, "'caption' should be text"),
    ({1: "a" * 20_001}, "the limit is 20,000"),
    ({1.5: "a"}, "'image_id' should be an integer or text"),
    ([{"n": 1, "caption": "a"}], "entry 0 has no 'file_name'"),
    ([], "non-empty JSON list"),
    ("", "not one JSON value"),
    ('{"image_id": 1}\n{"image_id": 2}', "line 1 has no 'caption'"),
  ],
)
def test_bad_results_are_refused_by_name(score, results, message):
  error = score(results, fails=True)
  assert "r.json" in error
  assert message in error


def test_metrics_are_chosen_by_any_usual_spelling(score, no_java):
  scores = score(RESULTS, "--metrics=cider-d, rouge")
  assert [name for name in NAMES if name in scores] == ["ROUGE_L", "CIDEr"]
  assert "choose one of: Bleu" in score(RESULTS, "--metrics=blue", fails=True)


def score_real(sgcap, real_data, name, flag):
  path = real_data / "metric_checks" / name
  references = path.with_name("captions_val2014.json")
  return sgcap("score", f"--results={path}", f"--references={references}", flag)


@pytest.mark.parametrize("name", MEASURED)
def test_real_results_to_four_decimals(sgcap, real_data, java, name):
  scores = score_real(sgcap, real_data, name, WITHOUT_METEOR)
  assert tuple(round(scores[metric] * 1e4) for metric in NAMES) == MEASURED[name]


@pytest.mark.parametrize("name", MEASURED)
def test_real_results_without_java(sgcap, real_data, no_java, name):
  scores = score_real(sgcap, real_data, name, WITHOUT_METEOR)
  assert [scores[m] * 1e4 for m in NAMES] == pytest.approx(MEASURED[name], abs=10)


def test_meteor_is_the_published_one(sgcap, real_data, java):
  scores = score_real(sgcap, real_data, next(iter(MEASURED)), "--metrics=METEOR")
  assert round(scores["METEOR"], 3) == 0.195


class Letters(tokenizers.Tokenizer):
  def split(self, caption):
    return [x for x in caption if x.isalpha()]


class Spaced(tokenizers.Tokenizer):
  def split(self, caption):
    return [caption]


def test_a_users_tokeniser_cuts_english_too(score):
  target = f"{__name__}:Letters"
  scores = score({2: "god"}, "--metrics=ROUGE_L", f"--tokenizer={target}")
  # "go" is common to these 3 letters and the 11 of "adogonasofa".
  precision, recall = 2 / 3, 2 / 11
  expected = 2.44 * precision * recall / (recall + 1.44 * precision)
  assert scores["ROUGE_L"] == pytest.approx(expected)
  assert scores["tokenizer"] == scores["tokenizer_target"] == target


@pytest.mark.parametrize(
  ("target", "message"),
  [
    ("absent:Words", "cannot be imported"),
    ("json:JSONDecoder", "no subclass"),
    ("sgcap_jax.tokenizers:Tokenizer", "cannot be built"),
    (f"{__name__}:Spaced", "with white space"),
  ],
)
def test_a_bad_tokeniser_is_refused(score, target, message):
  assert message in score(RESULTS, f"--tokenizer={target}", fails=True)


def test_a_string_is_one_reference_and_a_list_of_one_is_a_result(no_java):
  texts = {1: "a dog runs far", 2: "the cat sits still"}
  listed = {i: [text] for i, text in texts.items()}
  for results, references in ((texts, texts), (listed, texts), (listed, listed)):
    found = metrics.score_captions(results, references, "CIDEr")
    assert found["CIDEr"] == pytest.approx(10)
  found = metrics.compare_captions(listed, {1: "x", 2: "y"}, texts, "CIDEr,Bleu")
  assert found["CIDEr"]["difference"] == pytest.approx(10)


@pytest.mark.parametrize(
  ("results", "references", "message"),
  [
    ({1: ["a", "dog"]}, {1: "a dog"}, "2 results"),
    ({1: [{"caption": "a"}]}, {1: "a"}, "should be a string"),
    ({1: "a"}, {1: {"caption": "a"}}, "should be a string"),
    ({1: "a"}, {1: [["a", "dog"]]}, "should be a string"),
    ({1: b"a"}, {1: "a"}, "should be a string"),
    (["a"], ["a"], "should map image ids"),
  ],
)
def test_other_shapes_are_refused(results, references, message):
  with pytest.raises(UserError, match=message):
    metrics.score_captions(results, references)


def test_markers_get_a_note_and_a_warning(score, sgcap, no_java):
  assert "notes" not in score(RESULTS)
  (note,) = score({i: f"startseq {x} <end>" for i, x in RESULTS.items()})["notes"]
  assert "startseq, <end>" in note and note in sgcap.err


@pytest.mark.parametrize("text", ["собака бежит", "一只狗", "ein Hund läuft über Gras"])
def test_metrics_for_english_are_left_out_in_other_languages(text):
  found = metrics.score_captions({1: text}, {1: text}, "METEOR,SPICE")
  assert ["English" in why for why in found["unavailable"].values()] == [True, True]


def test_meteor_gets_a_note_where_the_language_is_in_doubt(monkeypatch, no_java):
  half = _measures.Measure.mean("METEOR", [0.5])
  monkeypatch.setattr(_measures, "meteor", lambda *_: [half])
  texts = {1: "seekor anjing berlari"}
  assert "English" in metrics.score_captions(texts, texts, "METEOR")["notes"][0]


@pytest.mark.parametrize("text", ["notes", "[]", '[{"image_id": 1, "caption": "a"}]'])
def test_per_image_keeps_a_users_file(score, sgcap, tmp_path, no_java, text):
  (file := tmp_path / "mine.json").write_text(text)
  assert "Name another file" in score(RESULTS, f"--per_image={file}", fails=True)
  assert file.read_text() == text and "CIDEr" in json.loads(sgcap.out)


def test_per_image_takes_wmd_too_but_only_of_one_set_of_vectors(
  score, tmp_path, no_java
):
  flag = f"--per_image={(file := tmp_path / 'each.json')}"
  score(RESULTS, flag, "--metrics=CIDEr")
  for name, bike in (("first.txt", "1 0"), ("other.txt", "1 5")):
    rows = f"man 2 1\nred 1 3\nriding 4 1\ndog 1 1\nsofa 3 5\nbike {bike}\n"
    (tmp_path / name).write_text(rows)
  score(RESULTS, flag, "--metrics=WMD", f"--vectors={tmp_path / 'first.txt'}")
  assert {"CIDEr", "WMD"} <= json.loads(before := file.read_text())[0].keys()
  other = f"--vectors={tmp_path / 'other.txt'}"
  assert "other scores" in score(RESULTS, flag, "--metrics=WMD", other, fails=True)
  assert file.read_text() == before


def test_per_image_adds_only_to_the_same_captions_scores(
  score, sgcap, tmp_path, no_java
):
  flag = f"--per_image={(file := tmp_path / 'each.json')}"
  for names in ("CIDEr", "Bleu", "Bleu", "ROUGE_L"):
    score(RESULTS, flag, f"--metrics={names}")
  before = file.read_text()
  assert [set(row) for row in json.loads(before)] == [{"image_id", *NAMES}] * 2
  for results in (RESULTS | {2: "a dog"}, {1: RESULTS[1]}):
    assert "Name another file" in score(results, flag, WITHOUT_METEOR, fails=True)
    assert file.read_text() == before and "CIDEr" in json.loads(sgcap.out)
