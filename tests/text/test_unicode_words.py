"""Words in any script: how they are cut, written out again and scored."""

import random
import unicodedata

import pytest

from sgcap_jax import metrics
from sgcap_jax.metrics import _measures
from sgcap_jax.tokenizers import UnicodeTokenizer

split, join = UnicodeTokenizer().split, UnicodeTokenizer().join

# A reference, a near miss and an unrelated caption.
LANGUAGES = {
  "Chinese": ("一匹马站在草地上", "一匹马躺在草地上", "厨房里有冰箱"),
  "Japanese": ("犬がボールを追う", "猫がボールを追う", "赤い電車"),
  "Korean": ("개가 공을 물고 있다", "개가 막대를 물고 있다", "빨간 기차"),
  "Thai": ("ม้ายืนอยู่ในน้ำ", "ม้านอนอยู่ในน้ำ", "รถไฟสีแดง"),
  "Lao": ("ມ້າຢືນຢູ່ໃນນ້ຳ", "ມ້ານອນຢູ່ໃນນ້ຳ", "ລົດໄຟສີແດງ"),
  "Khmer": ("ឆ្កែរត់លើស្មៅ", "ឆ្មារត់លើស្មៅ", "ឡានពណ៌ក្រហម"),
  "Burmese": ("ခွေးပြေးနေသည်", "ကြောင်ပြေးနေသည်", "ကားအနီ"),
  "Tibetan": ("ཁྱི་ནག་པོ་རྒྱུག", "རྟ་ནག་པོ་རྒྱུག", "མེ་ཏོག"),
  "Hindi": ("कुत्ता घास पर है", "घोड़ा घास पर है", "लाल गाड़ी"),
  "Kannada": ("ನಾಯಿ ಮನೆ ಮುಂದೆ", "ಬೆಕ್ಕು ಮನೆ ಮುಂದೆ", "ನೋಯು ಮಾನ ಮಂದಿ"),
  "Sinhala": ("ශ්\u200dරී ලංකා කොඩිය", "ශ්\u200dරී ලංකා සිතියම", "රතු මල"),
  "Persian": ("اسب\u200cها در دشت", "اسب\u200cها در رود", "قطار قرمز"),
  "Hebrew": ("ג׳ירפה ליד סנדוויץ'", "ג׳ירפה ליד עץ", 'חייל צה"ל'),
  "Greek": ("ένας σκύλος τρέχει", "ένας γάτος τρέχει", "κόκκινο τρένο"),
  "Ukrainian": ("м'яч на траві", "пес на траві", "червоний потяг"),
  "Amharic": ("ውሻ ሜዳ ላይ", "ፈረስ ሜዳ ላይ", "ቀይ መኪና"),
  "Adlam": ("𞤨𞤵𞤷𞤵 𞤣𞤮𞤺𞤺𞤭", "𞤨𞤵𞤷𞤵 𞤣𞤢𞤪𞤭", "𞤲𞤢𞤺𞤺𞤫"),
  "Vietnamese": ("con ngựa đứng yên", "con ngựa nằm yên", "tàu hỏa đỏ"),
  "French": ("l'homme qu'elle aide", "l'enfant qu'elle aide", "un train rouge"),
  "Italian": ("cane nell'acqua blu", "gatto nell'acqua blu", "un treno rosso"),
}
WORDS = {
  "「猫」，在（桌）上！！": "猫 在 桌 上",
  "３匹のＴシャツ、ｶﾞﾗｽ。": "3 匹 の t シ ャ ツ ガ ラ ス",
  "𠮷野家": "𠮷 野 家",
  "ม้า\u200bน\u0e4d\u0e49\u0e32": "ม้ า น้ำ",
  "ခွေး။ ကား": "ခွေး ကား",
  "कुत्ता। घर॥": "कुत्ता घर",
  "\u200fقـــطار، أحمر؟\u200e": "قطار أحمر",
  "اسب\u200c \u200cها": "اسب ها",
  "ΈΝΑΣ ΣΚΎΛΟΣ;": "ένας σκύλος",
  "İKİ IŞIK İzmir'de": "iki ışık izmir'de",
  "It is in İzmir": "it is in izmir",
  "«Пёс» (рыжий)!! — спит.Кот": "пёс рыжий спит кот",
  "¿Qué? ¡Sí! „Zug“ l’été": "qué sí zug l'été",
  "Ո՞ւր է։": "ուր է",
  "col·legi": "col·legi",
  "a dog🐕👩🏽\u200d🚒🇯🇵": "a dog 🐕 👩🏽\u200d🚒 🇯🇵",
  "a &quot;cat&amp;quot; &#39;caf&eacute;&#x27; &notes;": "a cat café & notes",
  "<start> a <unk> ﬁsh</s>": "<start> a <unk> fish </s>",
  "soft\u00adly\x00 \u0301 \ud83d": "softly",
}
WRITTEN = (
  *(text for texts in LANGUAGES.values() for text in texts),
  "the dog's bed isn't (very) big",
  "an AT&T van for $5 at 50% off",
  "穿t恤的3个人",
  "a sign that says 出口 in red",
  "ม้า 2 ตัว",
)
ENGLISH = """A The the the a a of on with dog dog's dogs' isn't can't cannot gonna
  (red) [new] T-shirt U.S. 1,000 5:30 $5 50% #1 AT&T & &amp; &quot;big&quot; "stop"
  “go” cat’s o'clock o’clock café cafe\u0301 £3 20°C cats/dogs St. -- … <unk> -lrb-
  rock'n'roll 1990's flickr.com me@home.org C++ they're ma'am""".split()  # noqa: SIM905


@pytest.mark.parametrize(("caption", "words"), WORDS.items(), ids=range(len(WORDS)))
def test_words(caption, words):
  assert split(caption) == split(unicodedata.normalize("NFD", caption)) == words.split()


@pytest.mark.parametrize(
  ("typed", "word"),
  [
    ("м\u02bcяч", "м'яч"),
    ("o\u2018g\u2018il", "o\u02bbg\u02bbil"),
    ("അവന്\u200d", "അവൻ"),
    ("হঠাত্\u200d", "হঠাৎ"),
    ("❤\ufe0f", "❤"),
    ("葛\U000e0100", "葛"),
  ],
)
def test_two_ways_to_type_a_word_are_one_word(typed, word):
  assert split(typed) == split(word) == [word]


def test_captions_come_out_as_they_are_written():
  expected = [unicodedata.normalize("NFC", text) for text in WRITTEN]
  assert [join(split(text)) for text in WRITTEN] == expected


def test_any_text_is_written_out_to_the_same_words():
  rng = random.Random(0)
  pieces = [*"".join([*WORDS, *WRITTEN]), *ENGLISH, *" .,'-_/()!&" * 20]
  for _ in range(3000):
    words = split(text := "".join(rng.choices(pieces, k=rng.randint(1, 10))))
    assert " ".join(words).split() == words, ascii(text)
    assert split(join(words)) == words, ascii(text)


def test_the_official_tokeniser_reads_our_english_as_it_does_the_original(java):
  rng = random.Random(0)
  texts = [" ".join(rng.choices(ENGLISH, k=8)) + " a dog." for _ in range(300)]
  texts = [x.replace("o’c", "o'c").replace("e\u0301", "é") for x in texts]
  found = _measures.official_tokens([*texts, *(join(split(text)) for text in texts)])
  assert found[:300] == found[300:]


@pytest.fixture(params=["java", "no_java"])
def either_way(request):
  request.getfixturevalue(request.param)


def test_a_caption_encoded_and_decoded_scores_as_the_original(either_way):
  rng = random.Random(1)

  def caption(words):
    return " ".join(rng.choices(words, k=6)) + rng.choice(["", ".", "!", "。"])

  others = [[*" ".join(texts).split(), "(3)", "TV"] for texts in LANGUAGES.values()]
  pools = [ENGLISH + ["the"] * 30] * 80 + others
  originals = {i: caption(words) for i, words in enumerate(pools)}
  decoded = {i: join(split(text)) for i, text in originals.items()}
  references = {i: [originals[i], caption(words)] for i, words in enumerate(pools)}
  given, ours = (
    metrics.score_captions(x, references, "Bleu,ROUGE_L,CIDEr", per_image=True)
    for x in (originals, decoded)
  )
  assert given["per_image"] == ours["per_image"]
  assert ours["ROUGE_L"] == pytest.approx(1)


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_near_miss_is_between_the_reference_and_an_unrelated_caption(
  language, either_way
):
  reference, *others = LANGUAGES[language]
  results = dict(enumerate([unicodedata.normalize("NFD", reference), *others]))
  found = metrics.score_captions(
    results, dict.fromkeys(results, reference + "."), "Bleu", per_image=True
  )
  same, near, unrelated = (x["Bleu_1"] for x in found["per_image"].values())
  assert same == pytest.approx(1)
  assert 0.9 > near > 0.4 and unrelated < 0.2
  assert found["tokenizer"] == "unicode"


def test_among_english_only_the_other_scripts_are_kept_from_the_official_one(java):
  english = dict.fromkeys(range(3), "a dog on the mat, and a cat in a hat.")
  reference, _, unrelated = LANGUAGES["Kannada"]
  found = metrics.score_captions(
    english | {3: unrelated}, english | {3: reference}, "ROUGE_L"
  )
  assert (found["ROUGE_L"], found["tokenizer"]) == (0.75, "official+unicode")
