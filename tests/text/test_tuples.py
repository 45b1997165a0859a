"""A caption's objects, attributes and triples."""

import csv
import random
import re

import pytest
from gensim.parsing.porter import PorterStemmer

from sgcap_jax import data
from sgcap_jax._text import english


def facts(caption):
  return "; ".join(", ".join(x) for x in data.caption_tuples(caption) if len(x) > 1)


@pytest.mark.parametrize(
  ("caption", "expected"),
  [
    ("A man rides a brown horse.", "horse, brown; man, ride, horse"),
    ("Three goats stand on top of a hill", "goats, 3; goats, stand on top of, hill"),
    ("a black and white cat", "cat, black; cat, white"),
    ("The kettle is dark green", "kettle, dark green"),
    ("a girl in a coat holding a ski pole", "girl, wear, coat; girl, hold, ski pole"),
    ("the sky is grey in color", "sky, grey"),
    ("a man in colorful clothes", "clothes, colorful; man, wear, clothes"),
    ("a hut surrounded by trees", "trees, surround, hut"),
    ("a van parked by a wall", "van, park by, wall"),
    ("the baker’s apron", "baker, have, apron"),
    ("the tail of a kite", "kite, have, tail"),
    ("a bowl of soup", "soup, in, bowl"),
    ("a herd of cows in a field", "cows, in, field"),
    ("a cup and a spoon on a tray", "cup, on, tray; spoon, on, tray"),
    ("a jar with coins in it", "coins, in, jar"),
    ("a hot dog on a metal table", "table, metal; hot dog, on, table"),
    ("a boy trying to catch a ball", "boy, catch, ball"),
    ("A woman smiling. A dog on a rug.", "woman, smiling; dog, on, rug"),
    ("2,500 runners on a road", "runners, 2500; runners, on, road"),
  ],
)
def test_each_construction(caption, expected):
  assert facts(caption) == expected


@pytest.mark.parametrize(
  ("caption", "expected"),
  [
    ("a street with no cars", "street"),
    ("the door is not open", "door"),
    ("There is no rust or flaking paint. The hull is red.", "hull; hull, red"),
    ("There is no sign of rot in the beams.", "beams"),
    ("The pipe is dry, without cracks or leaks.", "pipe; pipe, dry"),
    ("No deep, branching cracks, wall staining or mould is seen.", ""),
    ("Negative for lead, mould and asbestos.", ""),
    ("The leaves are free of spots and insects.", "leaves"),
    ("Mould is absent.", ""),
    ("Mould and rot are not seen, but the roof is wet.", "roof; roof, wet"),
    ("The roof is wet and mould is absent.", "roof; roof, wet"),
    ("A leak has been ruled out.", ""),
    ("A leak cannot be ruled out.", "leak"),
    ("Mould: none. Rot: absent.", ""),
    ("No stain to suggest a leak or rot.", ""),
    ("No findings suggestive of rot.", ""),
    ("No rot, mild rust.", "rust; rust, mild"),
    ("No rot and the roof is wet.", "roof; roof, wet"),
    ("The probe doesn't show rot or mould in the beams.", "probe; beams"),
    ("Neither rot nor mould is present.", ""),
    ("There is no rot, nor is there mould.", ""),
    ("A boy without a cap or a scarf rides a pony.", "boy; pony; boy, ride, pony"),
    ("A boy wearing no cap and no shoes holds a kite.", "boy; kite; boy, hold, kite"),
    ("The boy isn't wearing a cap and holds a bat.", "boy; bat; boy, hold, bat"),
    ("The hen is not on the wall but on a box.", "hen; wall; box; hen, on, box"),
    ("A hen that never eats corn sleeps on a box.", "hen; box; hen, sleep on, box"),
    ("The hen is neither black nor white.", "hen"),
    ("The hen is not eating or drinking water.", "hen"),
    ("Nobody is riding a pony on the beach.", "beach"),
    ("A cart missing a wheel parked on a lane.", "cart; lane; cart, park on, lane"),
    ("No change in the small stain.", "stain; stain, small"),
    ("No rot in the beams or rust on the nails.", "beams; nails"),
    ("No rot is seen, and the roof is dry.", "roof; roof, dry"),
    ("A shed without the door and the roof.", "shed"),
    ("A shelf with no red jars and blue cups.", "shelf"),
    ("A boy with no cap and red shoes.", "boy; shoes; shoes, red"),
    ("The hen is not black and white.", "hen"),
    ("Not visible: rot, mould.", ""),
    ("Not only a hen but also a duck.", "hen; duck"),
  ],
)
def test_what_is_denied_is_left_out_and_the_rest_is_kept(caption, expected):
  assert "; ".join(map(", ".join, data.caption_tuples(caption))) == expected


@pytest.mark.parametrize(
  "caption",
  [
    "Zwei Kinder spielen Ball im Park.",
    "Graues Pferd frisst Heu",
    "Chat noir sur table orange",
    "Una niña lee un libro.",
    "Un gatto dorme sul divano.",
    "Een vrouw fietst over de brug.",
    "Koira juoksee nurmikolla.",
    "Seekor kucing tidur di kursi.",
    "Một con mèo đang ngủ.",
    "Лошадь ест сено",
    "一匹马在beach上跑。",
    "馬",
  ],
)
def test_a_caption_in_another_language_states_nothing(caption):
  assert not english.is_english(caption) and data.caption_tuples(caption) == []


@pytest.mark.parametrize(
  "caption",
  [
    "Grey horse eating hay.",
    "Frisbee",
    "Bibasilar atelectasis.",
    "a tv over a fridge",
    "Crème brûlée on a plate",
    "Los Angeles skyline",
    "A sign that reads 出口",
  ],
)
def test_terse_english_and_english_with_foreign_words_are_english(caption):
  stated = data.caption_tuples(caption)
  assert english.is_english(caption) and stated and "出口" not in str(stated)


def test_a_sentence_in_another_language_is_left_out_of_an_english_caption():
  caption = "The hen is on top of the wall. Ein Huhn sitzt. The sky is blue."
  assert data.caption_tuples(caption) == data.caption_tuples(
    caption.replace("Ein Huhn sitzt. ", "")
  )


def test_a_caption_of_very_many_denials_is_read():
  assert data.caption_tuples("rot is absent and no rust or mould, " * 500) == []


def test_any_words_give_distinct_tuples_of_listed_objects():
  lists = (
    words
    for name, words in vars(english).items()
    if isinstance(words, frozenset) and not name.startswith("_")
  )
  pools = [*map(sorted, lists), "dog cats red riding 's 7 é 猫 - '".split()]  # noqa: SIM905
  rng = random.Random(0)
  for _ in range(3000):
    words = (rng.choice(rng.choice(pools)) for _ in range(rng.randrange(12)))
    found = data.caption_tuples(text := " ".join(words))
    assert len(set(found)) == len(found) and all(map(all, found)), text
    assert all((noun,) in found for x in found for noun in x[::2]), text


def test_tuples_grow_no_faster_than_the_caption():
  nouns = " and ".join(f"thing{n}" for n in range(300))
  assert len(data.caption_tuples(f"{nouns} on {nouns}")) < 10 * 600


def test_f1_on_factual(real_data):
  stem, digits = PorterStemmer().stem_sentence, english.NUMBERS

  def stems(tuples):
    return {tuple(stem(digits.get(part, part)) for part in x) for x in tuples}

  scores = []
  for row in csv.DictReader((real_data / "factual/dev.csv").read_text().splitlines()):
    truth = []
    for fact in re.findall(r"\( *(.*?) *\)", row["scene_graph"]):
      parts = re.split(" *, *", fact)
      parts = parts[::2] if parts[1:2] == ["is"] else parts
      truth += [parts, *([noun] for noun in parts[::2])]
    found, truth = stems(data.caption_tuples(row["caption"])), stems(truth)
    scores.append(2 * len(found & truth) / (len(found) + len(truth)))
  assert len(scores) == 1000 and sum(scores) / len(scores) > 0.84
