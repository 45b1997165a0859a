"""CHAIR (Rohrbach et al. 2018), which measures object hallucination in captions."""

from collections.abc import Collection, Mapping
from typing import Any

from sgcap_jax._errors import UserError, some
from sgcap_jax._text import english
from sgcap_jax._text.tokenizers import UnicodeTokenizer
from sgcap_jax.metrics import _inputs
from sgcap_jax.metrics._inputs import Captions

# Each group is one of COCO's 80 classes, then common synonyms from the CHAIR paper.
_WORDS = """
person people man woman boy girl child kid baby lady guy adult male female player skier
snowboarder skateboarder skater rider biker bicyclist passenger worker chef officer
policeman pitcher mother father bride groom student teenager gentleman driver soldier
cowboy; bicycle bike; car van taxi cab suv jeep automobile minivan sedan; motorcycle
motorbike motor_bike motor_cycle scooter moped; airplane plane air_plane jet jetliner
aircraft biplane; bus trolley; train locomotive; truck pickup firetruck; boat ship
sailboat canoe kayak yacht ferry motorboat rowboat barge vessel; traffic_light
traffic_signal stop_light stoplight street_light streetlight; fire_hydrant hydrant;
stop_sign; parking_meter; bench; bird duck goose seagull gull pigeon parrot swan owl
pelican ostrich peacock flamingo hummingbird turkey; cat kitten; dog puppy pug poodle
bulldog terrier; horse pony foal; sheep lamb ram goat; cow cattle bull calf ox buffalo;
elephant; bear panda; zebra; giraffe; backpack; umbrella; handbag purse wallet
briefcase; tie bow_tie bow; suitcase suit_case luggage; frisbee; skis ski; snowboard;
sports_ball ball; kite; baseball_bat; baseball_glove; skateboard; surfboard;
tennis_racket racket; bottle; wine_glass; cup; fork; knife; spoon; bowl container;
banana; apple; sandwich burger hamburger sub; orange; broccoli; carrot; hot_dog; pizza;
donut doughnut bagel; cake cupcake pancake cheesecake; chair seat stool; couch sofa
recliner futon; potted_plant houseplant; bed; dining_table table desk; toilet
toilet_seat urinal; tv television monitor; laptop laptop_computer computer notebook;
mouse; remote; keyboard; cell_phone phone cellphone smartphone telephone; microwave;
oven stove stovetop; toaster; sink; refrigerator fridge freezer; book; clock; vase;
scissors; teddy_bear; hair_drier hairdryer; toothbrush
"""
_ROWS = [[x.replace("_", " ") for x in row.split()] for row in _WORDS.split(";")]
CLASSES = {row[0] for row in _ROWS}
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra")
_CLASS_BY_WORD: dict[str, str | None] = {
  **{word: row[0] for row in _ROWS for word in row},
  # In these pairs, the first word is not an object: "baby elephant" names no person.
  **{f"{age} {x}": x for age in ("baby", "adult") for x in (*_ANIMALS, "giraffe")},
  **{"passenger jet": "airplane", "passenger train": "train", "train track": None},
}


def chair(
  results: Captions, references: Captions, objects: Mapping[Any, Collection[str]]
) -> dict[str, float]:
  """Measures how often English captions name a COCO object that is not in the image.

  An object is in an image if it is annotated there, or a reference names it. The list
  of synonyms is shorter than that of Rohrbach et al. 2018.

  Args:
    results: a caption by image id.
    references: the true captions by image id.
    objects: the names of each image's annotated classes, by its id.

  Returns:
    `CHAIRs`, the share of captions that name an absent object, and `CHAIRi`, the share
    of the objects named that are absent. Lower is better.

  Example:
    found = metrics.chair({1: "a cat on a sofa"}, {1: "a couch"}, {1: ["dog"]})
    assert found == {"CHAIRs": 1.0, "CHAIRi": 0.5}
  """
  captions = _inputs.one_caption_each(results)
  truths = _inputs.references_of(references, captions)
  if missing := [i for i in captions if i not in objects]:
    raise UserError(f"objects has no entry for images {some(missing)}.")
  absent = []
  for image_id, caption in captions.items():
    present = set(objects[image_id]).union(*map(classes_named, truths[image_id]))
    absent.append([name not in present for name in classes_named(caption)])
  return {
    "CHAIRs": sum(map(any, absent)) / max(1, len(absent)),
    "CHAIRi": sum(map(sum, absent)) / max(1, sum(map(len, absent))),
  }


def classes_named(caption: str) -> list[str]:
  """Returns the COCO class of each object in `caption`, such as couch for "sofa"."""
  classes: list[str | None] = []
  previous = ""
  for word in UnicodeTokenizer().split(caption):
    forms = (word, *english.lemmas(word).get("NOUN", ()), word.removesuffix("s"))
    if pairs := [x for form in forms if (x := f"{previous} {form}") in _CLASS_BY_WORD]:
      classes[-1], previous = _CLASS_BY_WORD[pairs[0]], ""
    else:
      classes.append(next(filter(None, map(_CLASS_BY_WORD.get, forms)), None))
      previous = word
  return [name for name in classes if name]
