"""Captions get the case and punctuation of those that were learned from."""

import pytest

from sgcap_jax import data
from sgcap_jax._text.spelling import Spelling
from sgcap_jax.tokenizers import UnicodeTokenizer

TOKENIZER = UnicodeTokenizer()


def fit(texts, unknown=()):
  pairs = [(text, TOKENIZER.split(text)) for text in texts]
  return Spelling.fit(pairs, {x for _, words in pairs for x in words} - set(unknown))


def plain(text):
  return TOKENIZER.join(TOKENIZER.split(text))


CITY = [
  *("A dog in New York.", "A new car in the U.S.", "A man in new shoes.", "A new cat."),
  *("A NASA van, parked by a TV.", "iPhones on a desk.", "A dog's bowl (empty)."),
  *("The Empire State building.", "A state fair.", "A big state park."),
  "A dog sleeps. The cat watches.",
]


@pytest.mark.parametrize(
  "texts",
  [
    CITY,
    ["a dog on grass", "two cats in paris"],
    ["Un chien court !", "Deux chats : ils dorment !"],
    ["Ein Hund läuft über die Straße.", "Zwei Hunde, die schlafen."],
    ["Кот спит в Москве.", "Собака, которая бежит."],
    ["一只狗在草地上，很开心。", "两只猫在睡觉。"],
    ["Bir köpek İzmir'de koşuyor.", "Kedi uyuyor."],
  ],
)
def test_training_captions_come_back_as_they_were_written(texts):
  spelling = fit(texts)
  assert [spelling.write(plain(text), TOKENIZER) for text in texts] == texts


@pytest.mark.parametrize(
  "text", ["A cat in New York.", "A dog in new shoes by a NASA TV.", "New York."]
)
def test_new_captions_follow_the_same_habits(text):
  assert fit(CITY).write(plain(text), TOKENIZER) == text


def test_no_space_is_written_before_a_comma_or_a_full_stop():
  spelling = fit(["Two cats , both black , sleep ."])
  assert spelling.write("two cats both sleep", TOKENIZER) == "Two cats, both sleep."


def test_a_few_odd_captions_change_nothing():
  odd = ["A DOG ON A RED SOFA", "A Dog On A Red Sofa", "a dog, on grass"]
  spelling = fit(["A dog on a mat."] * 20 + odd)
  assert spelling.write("a dog on a red sofa", TOKENIZER) == "A dog on a red sofa."


def test_a_word_that_people_spell_both_ways_gets_one_form():
  texts = ["A TV on a desk."] * 5 + ["A tv on a desk."] * 2 + ["A tv stand."]
  assert fit(texts).write("a tv stand", TOKENIZER) == "A TV stand."


def test_words_outside_the_vocabulary_are_not_recorded():
  assert "smith" not in str(fit(["A dog of Ann Smith, asleep."], ["smith"])).lower()


def test_fine_tuning_keeps_the_names_that_its_own_captions_lack():
  child = fit(["a tv in york"]).with_forms_of(fit(CITY), {"a", "tv", "in", "york"})
  assert child.write("a nasa tv in york", TOKENIZER) == "a NASA tv in york"


def test_fine_tuning_keeps_no_pair_of_the_parents_words():
  parent = fit(CITY)
  child = fit(["a tv"]).with_forms_of(parent, {"a", "tv"})
  assert "new york" in str(parent) and "new york" not in str(child)


def test_real_captions_keep_their_words_and_mostly_their_spelling(real_data):
  examples = data.read_captions(real_data / "coco_val2014")
  spelling = fit(x for e in examples if e.split == "train" for x in e.captions)
  texts = [x.strip() for e in examples if e.split == "val" for x in e.captions]
  written = [spelling.write(plain(text), TOKENIZER) for text in texts]
  pairs = list(zip(texts, written, strict=True))
  assert sum(plain(a) == plain(b) for a, b in pairs) > 0.998 * len(pairs)
  assert sum(a == b for a, b in pairs) > 0.65 * len(pairs)
