"""Maps a detector's names for things to a parser's."""

from collections.abc import Collection, Iterable

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._io import fields

# For COCO's names: what VRD and Visual Genome call the same thing, nearest first.
_OTHER_NAMES = {
  "airplane": ("plane",),
  "backpack": ("bag",),
  "baseball bat": ("bat",),
  "baseball glove": ("glove",),
  "bicycle": ("bike",),
  "cell phone": ("phone",),
  "couch": ("sofa",),
  "dining table": ("table",),
  "eye glasses": ("glasses",),
  "fire hydrant": ("hydrant",),
  "handbag": ("purse", "bag"),
  "person": ("man", "people"),
  "potted plant": ("plant",),
  "refrigerator": ("fridge",),
  "skis": ("ski",),
  "sports ball": ("ball",),
  "stop sign": ("sign",),
  "street sign": ("sign",),
  "suitcase": ("luggage", "bag"),
  "teddy bear": ("bear",),
  "tennis racket": ("racket",),
  "traffic light": ("light",),
  "tv": ("television", "monitor", "screen"),
  "wine glass": ("glass", "cup"),
}


def match(
  names: Iterable[str], classes: Collection[str], own: str = ""
) -> dict[str, str | None]:
  """The class of each name, or None. `own` is the user's `name=class,name=class`."""
  found: dict[str, str | None] = {}
  for name in names:
    options = (name, *_OTHER_NAMES.get(name, ()))
    found[name] = next((option for option in options if option in classes), None)
  for name, target in parse(own).items():
    problem = f"graphs.label_map has '{name}={target}'"
    if name not in found:
      raise UserError(f"{problem}, but the detector's labels are {some(found, 100)}.")
    if target not in classes:
      raise UserError(f"{problem}, but the parser's classes are {some(classes, 200)}.")
    found[name] = target
  return found


def parse(own: str) -> dict[str, str]:
  pairs: dict[str, str] = {}
  for entry in filter(str.strip, own.split(",")):
    name, has_sign, target = map(fields.clean_label, entry.partition("="))
    problem = f"graphs.label_map has {entry.strip()!r}"
    if not has_sign or "=" in target:
      raise UserError(f"{problem}. Write it as 'person=man,cell phone=phone'.")
    if pairs.setdefault(name, target) != target:
      raise UserError(f"{problem} and '{name}={pairs[name]}'. Keep one.")
  return pairs
