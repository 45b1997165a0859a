"""Our tokeniser against Stanford's."""

import json

import pytest

from sgcap_jax.metrics import _measures
from sgcap_jax.tokenizers import PtbTokenizer

tokenize = PtbTokenizer().split
CASES = {
  "A man's dog isn't here.": "a man 's dog is n't here",
  "We cannot, and aren't gonna!": "we can not and are n't gon na",
  "A T-shirt for $5, cats/dogs": "a t-shirt for $ 5 cats/dogs",
  "1,000 U.S. flags at 5:30": "1,000 u.s. flags at 5:30",
  'A "stop" sign (red) [new]': "a stop sign -lrb- red -rrb- -lsb- new -rsb-",
  "Wow!! Look... a cat -- no; two": "wow !! look a cat no two",
  "The dog\u2019s \u201cbed\u201d": "the dog 's bed",
  "An AT&T van, black & white": "an at&t van black & white",
  "St. Louis at 3 o'clock": "st. louis at 3 o'clock",
  "  Un café\r\nà\u2028Paris\t": "un café à paris",
  "a ||| b": "a | | | b",
  "...": "",
  "": "",
}


@pytest.mark.parametrize(("caption", "tokens"), CASES.items())
def test_examples(caption, tokens):
  assert " ".join(tokenize(caption)) == tokens


def test_the_examples_are_what_the_official_tokeniser_gives(java):
  assert _measures.official_tokens(list(CASES)) == list(CASES.values())


def test_composed_and_decomposed_accents_are_one_word():
  assert tokenize("cafe\u0301.") == tokenize("caf\u00e9") == ["caf\u00e9"]


def test_real_captions(real_data, java):
  files = real_data.rglob("captions_val201[47].json")
  entries = (e for file in files for e in json.loads(file.read_bytes())["annotations"])
  texts = sorted({entry["caption"] for entry in entries})
  pairs = zip(texts, _measures.official_tokens(texts), strict=True)
  same = sum(" ".join(tokenize(text)) == tokens for text, tokens in pairs)
  assert len(texts) > 10_000
  assert same / len(texts) >= 0.999
