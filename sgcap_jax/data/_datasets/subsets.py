"""Selects the subsets of COCO that published scene-graph captioners train on."""

import posixpath
from collections.abc import Collection

from sgcap_jax._errors import UserError
from sgcap_jax.data._records import Record
from sgcap_jax.data._store.digests import hashed_fraction

OF_GENOME = ("vg_coco", "coco_gt")
_HELD_OUT = 2000  # images in each of VG-COCO's validation and test splits


def is_val2014(image: Record) -> bool:
  return "_val2014_" in posixpath.basename(image["file_name"])


def select(
  images: dict[str, Record], name: str, in_genome: Collection[str], seed: int
) -> dict[str, Record]:
  """Returns the COCO subset `name`. Every subset but `all` trains on train2014 alone.

  `coco_gt` has the images that are also in Visual Genome, with Karpathy's splits.
  `vg_coco` has the same images, but Li and Jiang's paper does not list its val and test
  images, so they are sampled from val2014 by hash.
  """
  if name == "all":
    return images
  if name in OF_GENOME:
    images = {i: image for i, image in images.items() if image["coco_id"] in in_genome}
  val2014 = {i for i, image in images.items() if is_val2014(image)}
  splits = {i: image["split"] for i, image in images.items()}
  splits = {i: x for i, x in splits.items() if not (i in val2014 and x == "train")}
  if name == "vg_coco":
    drawn = sorted(val2014, key=lambda i: hashed_fraction(i, f"vg_coco {seed}"))
    count = min(_HELD_OUT, len(drawn) // 2)
    splits = {i: "train" for i in images if i not in val2014}
    splits |= dict.fromkeys(drawn[:count], "test")
    splits |= dict.fromkeys(drawn[count : 2 * count], "val")
  if "train" not in splits.values():
    among = " that Visual Genome has too" if name in OF_GENOME else ""
    raise UserError(
      f"data.subset={name} trains on the images of train2014{among}, and there are "
      "none. Add them, or set --config.data.subset=all."
    )
  return {i: image | {"split": splits[i]} for i, image in images.items() if i in splits}
