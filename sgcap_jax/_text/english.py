"""English word lists and inflections, and tests of whether a text is English.

Which words may be nouns, verbs or adjectives is looked up in LemmInflect's dictionary.
"""

import functools
import itertools
import unicodedata
from collections.abc import Sequence

import regex


def _words(text: str) -> frozenset[str]:
  return frozenset(word.replace("_", " ") for word in text.split())


DEGREES = _words("very really just also only more much such other")
COUNTS = _words("one 1 several many few multiple numerous")
DETERMINERS = (DEGREES | COUNTS) - {"one"} | _words(
  """a an the some this these those each every another both all any its his her their my
  your our various lots alot"""
)
_TWO_TO_TWELVE = "two three four five six seven eight nine ten eleven twelve"
NUMBERS = {word: str(number) for number, word in enumerate(_TWO_TO_TWELVE.split(), 2)}
PRONOUNS = _words(
  "it them him he she they itself themselves himself herself i you we each_other"
)
COPULAS = _words("is are was were be being been am 're looks_like appears_to_be")
CONTRASTS = _words("but yet however")
CONJUNCTIONS = _words("and or , & plus") | CONTRASTS
RELATIVES = _words("that which who")
BREAKS = _words(
  """. ; : ! ? while as when where there here because then whilst although though except
  other_than apart_from aside_from"""
)
AUXILIARIES = _words("will would could does do did may might must should can_be")
# These words negate only the nouns after them: "a man without a hat" keeps the man.
WITHOUT = _words(
  """without sans free_of free_from clear_of devoid_of void_of empty_of negative_for
  instead_of rather_than absence_of lack_of lacks lack resolution_of removal_of
  denies denied deny excludes excluding rules_out rule_out ruling_out"""
)
NEGATIONS = _words("no not neither nor none_of") | WITHOUT
# These words negate the next noun ("missing teeth") or the subject ("a leg is absent").
ABSENCES = _words("absent missing lacking ruled_out excluded resolved")
# "Not" before one of these words means the subject is absent: "a dog is not visible".
PRESENT = _words(
  """present seen visible shown identified detected noted observed evident apparent
  found demonstrated visualized visualised appreciated pictured depicted in_sight
  in_view"""
)
# Negation carries past these words: "no findings that suggest a leak" denies the leak.
EVIDENCE = _words("evidence sign finding indication suspicion concern feature")
VERBS_OF_EVIDENCE = _words("suggest indicate represent include concern")
SPECIFYING = _words("of such_as like consistent_with compatible_with suspicious_for")
# These adjectives end a negated list: in "no leak, mild rust", the rust is there.
AFFIRMING = _words(
  """mild moderate slight minimal stable unchanged persistent normal clear intact
  unremarkable"""
)
PREPOSITIONS = _words(
  """on in at of with by near under over above below behind beside besides between
  inside outside into onto from to for through across along alongside around against
  beneath underneath atop among amongst amid toward towards past down up off out upon
  within beyond during like about after before throughout next_to close_to out_of
  in_between away_from adjacent_to full_of nearby such_as consistent_with
  compatible_with suspicious_for"""
)
# Prepositions and adverbs that go with a verb, and may have no object.
PARTICLES = _words("down up off out away together around outside inside alone back")
ADVERBS = _words("ready away well sideways")
# These nouns are part of compound prepositions, such as "on top of".
PLACES = _words(
  """top front side back middle edge corner center centre bottom base end left right
  rear"""
)
# As in "right behind" and "level with", these begin a preposition.
_NOT_VERBS_IN_PREDICATES = _words("right close level parallel")
# These nouns do not count as objects: in "a group of people", only "people" does.
QUANTITIES = _words(
  """group bunch lot couple pair herd flock crowd row line stack pile piece slice set
  bit patch variety assortment number collection kind type sort picture photo image
  photograph view shot part section close_up closeup cluster array series bundle team
  body plenty ton mound bank heap clump"""
)
# These nouns name nothing that a box could be drawn around.
UNBOXABLE = _words(
  """day night time morning evening afternoon dusk sunset sunrise weather wind air shade
  background foreground distance scene setting area place space spot position direction
  way half upside outside inside outdoors indoors home town city country wild nature
  something anything everything thing item object stuff other what how us size shape
  color style design detail focus look motion action fun work use sale business amount
  selfie close-up display event game match sport race ride trick stunt jump swing hit
  pitch serve turn run walk play flight bite cut tennis baseball soccer traffic
  construction formation arrangement mixture neighborhood family friend"""
)
# These words for a person stand for "person" in a scene graph.
PERSONS = _words("people someone somebody individual")
CONTAINERS = _words(
  "plate bowl glass cup bottle box basket vase tray bag jar pot pan mug dish platter"
)
AREAS = _words("field forest area wall shelf table garden")
DEPICTIONS = _words(
  "statue sculpture reflection painting drawing portrait model shadow"
)
CLOTHES = _words(
  """shirt t-shirt tshirt jacket coat dress suit hat cap pants jeans shorts skirt
  sweater sweatshirt uniform wetsuit helmet top outfit tie vest hoodie jersey bikini
  glasses sunglasses costume apron clothes clothing robe gown scarf blouse gear"""
)
COLOURS = _words(
  """red orange yellow green blue purple pink brown black white gray grey beige tan
  silver gold maroon teal blond blonde"""
)
SHADES = _words("light dark bright pale navy")
# Before another noun, these nouns are attributes: "metal pole" is a pole that is metal.
MATERIALS = _words(
  """metal wood brick stone glass plastic leather steel cement concrete paper wire iron
  dirt tile marble ceramic porcelain chrome cardboard wicker granite asphalt gravel
  chocolate baby adult plaid denim rock pine grass toy stainless"""
)
# These compounds are kept whole, or "hot dog" would be read as a dog that is hot.
COMPOUNDS = _words(
  """hot_dog hot_dogs living_room dining_room dining_table parking_lot parking_meter
  parking_meters cutting_board remote_control remote_controls french_fries ice_cream
  wet_suit toilet_paper paper_towel paper_towels light_pole light_post light_fixture
  light_switch orange_juice home_plate swimming_pool tennis_court double_decker
  shopping_bag shopping_cart playing_field chopping_board t_shirt do_not_enter"""
)
# LemmInflect lists these words as adjectives, but here they are read as the start of a
# compound noun, as in "video game".
COMPOUNDING = _words("plane video home cross game country flash")
_ALWAYS_PLURAL = _words(
  "glasses sunglasses pants jeans shorts scissors clothes goggles fries woods stairs"
)
# These nouns seldom follow "a" or "an".
UNCOUNTED = _ALWAYS_PLURAL | _words(
  """snow water grass sand dirt mud hay ice gravel pavement smoke foliage traffic food
  meat bread rice pasta broccoli lettuce bacon toast milk hair fur luggage furniture
  clothing equipment gear graffiti trash garbage"""
)
NOUNS_IN_ING = _words(
  """building ceiling painting railing clothing writing awning icing frosting topping
  lettering flooring siding bedding lighting fencing dressing drawing netting landing
  crossing opening wedding evening morning housing shelving padding molding paneling"""
)
# These words are read as verbs after a noun that agrees in number: "dogs play".
COMMON_VERBS = _words(
  """sit stand hold wear ride walk play eat look lie lay fly carry hang watch run jump
  swing hit throw catch pull graze pose smile wait take go make show contain cover lean
  rest sleep drive cut talk use drink read stare grow have get prepare travel pass cross
  surround perform reach kick feed swim float gather pour serve move come appear seem
  enjoy lead line fill adorn"""
)
# After these verbs, "by" introduces a place and not an agent: "parked by a wall".
VERBS_OF_PLACE = _words("park sit seat stand locate place stop dock set lay position")
# These are NLTK's 153 English stop words.
STOP_WORDS = _words(
  """a about above after again against ain all am an and any are aren as at be because
  been before being below between both but by can couldn d did didn do does doesn doing
  don down during each few for from further had hadn has hasn have haven having he her
  here hers herself him himself his how i if in into is isn it its itself just ll m ma
  me mightn more most mustn my myself needn no nor not now o of off on once only or
  other our ours ourselves out over own re s same shan she should shouldn so some such t
  than that the their theirs them themselves then there these they this those through to
  too under until up ve very was wasn we were weren what when where which while who whom
  why will with won wouldn y you your yours yourself yourselves"""
)
# These are the stop words that are not also common in other languages' captions.
_ONLY_ENGLISH = frozenset(x for x in STOP_WORDS if len(x) > 1 or x == "a") - {
  *("am", "as", "do", "ma", "me", "no", "so", "ve")
}
# Text seems English if at least this fraction of its words are English stop words. In
# COCO's captions, the fraction is about 0.45.
_LEAST_FUNCTION_WORDS = 0.2
# Function words of other languages in Latin script, in this order: German,
# Dutch, Scandinavian, French, Spanish, Portuguese, Italian, Romanian, Slavic, Finnish
# and Hungarian, Turkish, Indonesian, Tagalog and Swahili.
_FOREIGN = _words(
  """ein eine einem einen einer eines der das dem des und mit auf im ist sind zwei drei
  vor neben von zu zum zur bei beim aus kein keine nicht unter
  een het op zijn aan voor naast bij twee staat zit naar geen
  ett og och med av af som til ved
  le la les un une du et est sur en dans avec au aux deux sont pour devant
  sous qui pas de
  el una unos unas del con por sobre junto dos que al se su
  um uma em na da com ao nas uns
  il gli uno di che sul sulla nel nella della dei su
  pe cu si unui unei
  ze od przy jest na je po
  ja ovat kanssa egy az
  bir ve ile bu iki
  yang di dan dengan sebuah seekor seorang sedang itu ini dari ke
  ang ng mga sa isang wa ya kwa katika"""
)
# These words exist in English and in other languages, so they are no sign of either.
_AMBIGUOUS = _words(
  """am an as come den die do door er hat in is las los ma man me men met no on par per
  pod so son ten to van ve war was we"""
)
_ENGLISH_PAIRS = frozenset((word, "a") for word in ("in", "on", "is", "to"))
# `is_english` adds these scores for an English function word ("the") and a foreign one.
_ENGLISH_SCORE, _FOREIGN_SCORE = 4, -5
_VOWEL_SOUND = regex.compile(
  r"(?!uni[cfnoqtv]|u[fkrst][aeiou]|u(s[ab]?)?\b|eu|ewe|onc?e\b)[aeiou]"
  r"|hour|hon[eo][sru]|heir|(suv|rv|lcd|x|mp3|8.*|11|18)\b|xbox"
)
_WORD = regex.compile(
  r"(?:\p{Latin}\p{M}*)+|\p{Han}|[\p{L}\p{M}--\p{Latin}\p{Han}]+", regex.V1
)
_OTHER_SCRIPT = regex.compile(r"(?:[\p{L}--\p{Latin}]\p{M}*){2,}|\p{Han}", regex.V1)
# Endings of English words that the dictionary lacks, many of them technical.
_ENGLISH_ENDING = regex.compile(
  r"..(?:ed|[^aeiouj]y|ic|ics|ous|ness|less|ism|sis|itis|oid|ax|[ui]lar|[^aeiou]ial)$"
)


@functools.lru_cache(maxsize=2**16)
def _is_in_dictionary(word: str) -> bool:
  import lemminflect

  return bool(lemminflect.getAllLemmas(word))


@functools.lru_cache(maxsize=2**16)
def lemmas(word: str) -> dict[str, tuple[str, ...]]:
  """Looks up a lower-case word's lemmas, by part of speech: NOUN, VERB, ADJ or ADV."""
  import lemminflect

  by_part = lemminflect.getAllLemmas(word)
  if not by_part and len(word) > 5 and word.endswith(("ing", "ed")):
    return lemminflect.getAllLemmasOOV(word, "VERB")
  return by_part


def singular(noun: str) -> str:
  """Makes a noun singular, or the last word of a compound such as "hot dogs"."""
  *first, last = noun.split()
  if last in _ALWAYS_PLURAL:
    return noun
  return " ".join([*first, min(lemmas(last).get("NOUN", [last]), key=len)])


def as_label(noun: str) -> str:
  """Returns a noun as a graph has it: in the singular, and "person" for "people"."""
  return "person" if noun in PERSONS else singular(noun)


def is_plural(noun: str) -> bool:
  return singular(noun) != noun or noun in ("people", "sheep", "cattle")


def with_participle(predicate: str) -> str:
  """Puts a predicate's verb in -ing, if it is in its base form: "sitting on"."""
  first, *rest = predicate.split()
  is_preposition = not PREPOSITIONS.isdisjoint([first, predicate.strip()])
  is_preposition |= rest == ["of"] and (first in PLACES or first in QUANTITIES)
  is_preposition |= bool(rest) and first in _NOT_VERBS_IN_PREDICATES
  if is_preposition or verb(first) != first or first in ("be", "have"):
    return predicate
  import lemminflect

  return " ".join([lemminflect.getInflection(first, "VBG")[0], *rest])


def verb(word: str) -> str | None:
  """Returns the verb of which a word is a form, such as "ride" for "rode", or None."""
  return next(iter(lemmas(word).get("VERB", ())), None)


def indefinite_article(word: str) -> str:
  """Returns "a" or "an", whichever goes before a word in lower case."""
  return "an" if _VOWEL_SOUND.match(word) else "a"


def has_function_words(words: Sequence[str]) -> bool:
  """Tells whether at least a fifth of `words` are English stop words, like "the"."""
  count = sum(word in _ONLY_ENGLISH for word in words)
  return count >= _LEAST_FUNCTION_WORDS * len(words)


def may_be_english(words: Sequence[str]) -> bool:
  """Tells whether `words` may be English, allowing for a loanword such as "café"."""
  foreign = sum(not x.isascii() and any(map(str.isalpha, x)) for x in words)
  has_english_word = not _ONLY_ENGLISH.isdisjoint(words)
  return not foreign or (3 * foreign <= len(words) and has_english_word)


def is_english(caption: str) -> bool:
  """Tells whether a caption is English, by summing a score for each of its words.

  It needs no function word, so that "Brown dog running across grass" is English.
  """
  words = _WORD.findall(unicodedata.normalize("NFKC", caption).lower())
  scores = [_english_score(word) for word in words]
  if _FOREIGN_SCORE in scores and _ENGLISH_SCORE not in scores:
    # Nouns such as "table" and "orange" are French too, but "in a" is only English.
    return not _ENGLISH_PAIRS.isdisjoint(itertools.pairwise(words))
  return sum(scores) >= -1


def without_other_scripts(text: str) -> str:
  return text if text.isascii() else _OTHER_SCRIPT.sub(" ", text)


@functools.lru_cache(maxsize=2**16)
def _english_score(word: str) -> int:
  """Scores a lower-case word: above 0 if it suggests English, below 0 if not."""
  if word in _FOREIGN:
    return _FOREIGN_SCORE
  if not word.isascii():
    return -2
  if word in _AMBIGUOUS or len(word) == 1:
    return int(word == "a")
  if word in STOP_WORDS or word in PREPOSITIONS:
    return _ENGLISH_SCORE
  if _is_in_dictionary(word):
    return 2 if len(word) > 3 else 1
  return 0 if _ENGLISH_ENDING.search(word) else -1
