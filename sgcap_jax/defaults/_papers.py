"""The rows of the two papers' tables. `docs/papers.md` says where they are silent."""

import re
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax.defaults._jobs import captioning, parsing

_VGG, _RESNET = "timm/vgg16.tv_in1k", "timm/resnet101.tv_in1k"
# The model's variant, and the arguments of its triple encoder.
LI_ROWS: dict[str, tuple[str, dict[str, Any]]] = {
  "nic": ("nic", {}),
  "obj": ("obj", {}),
  "rel": ("rel", {}),
  **{f"rel-{x}": ("rel", {"pooling": x}) for x in ("lstm", "max", "mean")},
  **{f"rel-n{n}": ("rel", {"count": n}) for n in (5, 10, 15)},
  "obj+rel-c": ("obj+rel-c", {}),
  "obj+rel-a": ("obj+rel-a", {}),
  "obj-r+rel-a": ("obj+rel-a", {}),
  "obj-r+rel-a+cider": ("obj+rel-a", {}),
}
_WANG_GRAPHS = ("", "-gated", "-ungated", "-pred", "-truth")
WANG_ROWS = ("i", *(x + how for x in ("g", "i+g") for how in _WANG_GRAPHS))


def li2019(row: str = "obj+rel-a", data: str = "coco") -> ConfigDict:
  """Returns a new config for a row of Li and Jiang's (2019) tables.

  Args:
    row: `nic`, `obj`, `rel`, `rel-lstm`, `rel-max`, `rel-mean`, `rel-n5`, `rel-n10`,
      `rel-n15`, `obj+rel-c`, `obj+rel-a`, `obj-r+rel-a` or `obj-r+rel-a+cider`. Letter
      case and punctuation do not count.
    data: `coco`, or `vg-coco` for the images that Visual Genome has too.
  """
  row = _choose("row", row, LI_ROWS)
  data = _choose("data set", data, ("coco", "vg-coco"))
  variant, triples = LI_ROWS[row]
  config = captioning(parsing("full", "message_passing"))
  config.data.subset = "no_restval" if data == "coco" else "vg_coco"
  config.data.count_val_words = True
  backbone = _RESNET if row.startswith("obj-r") else _VGG
  config.regions.update(source="parser", count=30, backbone=backbone, image_size=608)
  config.graphs.update(objects="parser", max_objects=50, max_relations=50, min_count=1)
  if variant == "nic":
    config.regions.update(source="grid", image_size=224)
  if variant == "rel":
    config.regions.source = "none"
  config.model = dict(
    target="sgcap_jax.models:HierarchicalCaptioner",
    variant=variant,
    hidden=512,
    dropout=0.5,
  )
  if "rel" in variant:
    encoder = dict(target="sgcap_jax.models:TripleEncoder", pooling="mean", count=10)
    config.model.encoder = encoder | triples
  else:
    config.graphs.source = "none"

  _plain_training(config, batch_size=13)
  config.train.optimizer.update(b1=0.8, clip_value=0.1, clip_norm=0)
  config.train.cross_entropy.update(epochs=50, learning_rate=5e-4)
  config.train.self_critical.epochs = 50 if row.endswith("+cider") else 0
  config.train.self_critical.task.baseline = "greedy"
  config.decode.update(beam_size=3, length_penalty=0, max_length=16)
  config.evaluate.metrics += ",SPICE,WMD"
  return config


def wang2019(row: str = "i+g", data: str = "") -> ConfigDict:
  """Returns a new config for a row of Wang, Beck and Cohn's (2019) tables.

  Args:
    row: `i`, `g` or `i+g`. The last two may end in `-gated` or `-pred`, which change
      nothing, in `-ungated`, or in `-truth` for Visual Genome's own graphs.
    data: `coco`, or `coco-gt` for the images that Visual Genome has too. By default
      `coco`, unless the row has true graphs, which need `coco-gt`.
  """
  variant, _, graphs = _choose("row", row, WANG_ROWS).partition("-")
  choices = ("coco-gt",) if graphs == "truth" else ("coco", "coco-gt")
  data = _choose(
    "data set" + " with true graphs" * (graphs == "truth"), data or choices[0], choices
  )
  config = captioning(parsing("full", "factorizable"))
  config.data.subset = "all" if data == "coco" else "coco_gt"
  config.regions.source = "none" if variant == "g" else "files"
  config.graphs.update(objects="parser", min_count=1)
  if graphs == "truth":
    config.graphs.update(source="files", min_count=5, missing="empty")
  config.model = dict(
    target="sgcap_jax.models:CascadeCaptioner",
    variant=variant,
    hidden=1024,
    dropout=0.5,
  )
  if variant == "i":
    config.graphs.source = "none"
  else:
    config.model.encoder = dict(
      target="sgcap_jax.models:GatedGCN",
      hidden=1024,
      layers=2,
      gated=graphs != "ungated",
    )

  _plain_training(config, batch_size=51)
  config.train.optimizer.update(name="adamax", clip_norm=0.25)
  config.train.cross_entropy.update(
    epochs=100, learning_rate=1e-3, schedule="plateau", decay_every=5, patience=10
  )
  config.train.cross_entropy.warmup_steps = 100  # The ungated rows need a warm-up.
  config.train.self_critical.epochs = 0
  config.evaluate.metrics += ",SPICE"
  return config


def _plain_training(config: ConfigDict, batch_size: int) -> None:
  """Removes what our own recipe adds. The papers count captions, five to an image."""
  config.train.batch_size = batch_size
  config.train.cross_entropy.task.label_smoothing = 0
  for stage in ("cross_entropy", "self_critical"):
    config.train[stage].update(schedule="constant", warmup_epochs=0)


def _choose(what: str, given: str, names: Collection[str]) -> str:
  """Matches a name, ignoring case and punctuation: `Rel (LSTM)` is `rel-lstm`."""

  def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())

  for name in names:
    if letters(name) == letters(given):
      return name
  raise UserError(f"There is no {what} {given!r}. Choose one of: {', '.join(names)}.")
