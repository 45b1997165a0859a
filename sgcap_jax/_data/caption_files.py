"""Finds a data set's caption and split files."""

import dataclasses

from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data.formats import table
from sgcap_jax._errors import UserError, some

HOW_TO_GET = {
  "coco": """\
Add --config.data.download=True, or download and unpack into one folder, say ~/coco:
  http://images.cocodataset.org/zips/train2014.zip    (13 GB)  -> train2014/
  http://images.cocodataset.org/zips/val2014.zip      (6 GB)   -> val2014/
  https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip
                                                               -> dataset_coco.json
COCO's own annotations/captions_{train,val}2014.json can stand in for the last.
Then add:  --config.data.root=~/coco
For scene graphs, add a folder of Visual Genome's or VRD's to train a parser on,
--config.graphs.root=FOLDER, or take them from boxes: --config.graphs.source=spatial
For your own photographs and a table of captions:  --config=configs/custom.py
To try the program with no data at all:  --config=configs/demo.py""",
  "flickr": """\
Set --config.data.root to a folder with Flickr8k's or Flickr30k's photographs and one of
dataset_flickr8k.json, dataset_flickr30k.json, Flickr8k.token.txt,
results_20130124.token, or Kaggle's captions.txt or results.csv.""",
  "custom": """\
Set --config.data.root to a folder with your photographs and a CSV, TSV or JSON Lines
file, such as captions.csv:
  file_name,caption
  dog.jpg,A dog runs along the beach.""",
}
_FOLDERS = ("", "annotations", "splits", "Flickr8k_text", "flickr30k_images")
_COCO_YEARS = tuple(
  (f"captions_train{year}.json", f"captions_val{year}.json") for year in (2014, 2017)
)
_FLICKR_8K = ("dataset_flickr8k.json", "Flickr8k.token.txt", "captions.txt")
_FLICKR_30K = ("dataset_flickr30k.json", "results_20130124.token", "results.csv")
_KARPATHY_LISTS = {split: f"karpathy_{split}_images.txt" for split in ("val", "test")}
_FLICKR_LISTS = {
  split: f"Flickr_8k.{word}Images.txt"
  for split, word in (("train", "train"), ("val", "dev"), ("test", "test"))
}


@dataclasses.dataclass(frozen=True)
class CaptionFiles:
  """Where a data set's captions and splits are written down."""

  captions: list[Path]
  split_dataset: Path | None  # dataset_coco.json, if read for its splits alone
  split_lists: dict[str, Path]
  is_coco: bool  # Or else a file in its layout may number the images in its own way.

  def paths(self) -> list[Path]:
    dataset = [self.split_dataset] if self.split_dataset else []
    return [*self.captions, *dataset, *self.split_lists.values()]


def find(root: Path | None, captions: Path | None, source: str) -> CaptionFiles:
  """Looks in the usual places under `root` for whatever is not named."""
  if root and not root.is_dir():
    raise UserError(f"data.root is {root}, which is no folder.\n{HOW_TO_GET[source]}")
  if captions and not captions.is_file():
    raise UserError(f"data.captions is {captions}, which is not a file.")
  finders = {
    "coco": (_find_coco, _find_flickr),
    "flickr": (_find_flickr,),
    "custom": (_find_table, _find_coco, _find_flickr),
  }
  if captions:
    files, finder = [captions], finders[source][0]
  else:
    found = ((find(root), find) for find in finders[source] if root)
    files, finder = next((pair for pair in found if pair[0]), ([], _find_coco))
  if not files:
    problem = f"{root} holds no captions" if root else "data.root is not set"
    raise UserError(f"{problem}.\n{HOW_TO_GET[source]}")
  is_coco = source == "coco" or files[0].name == "dataset_coco.json"
  if files[0].name.startswith("dataset_") and files[0].suffix == ".json":
    return CaptionFiles(files, None, {}, is_coco)
  if finder is _find_coco and (dataset := search(root, "dataset_coco.json")):
    return CaptionFiles(files, dataset[0], {}, True)
  is_30k = files[0].name in _FLICKR_30K
  lists = _lists(root, _KARPATHY_LISTS) or (
    {} if is_30k else _lists(root, _FLICKR_LISTS)
  )
  return CaptionFiles(files, None, lists, is_coco)


def coco_annotations(root: Path | None) -> list[Path]:
  return next(filter(None, (search(root, *year) for year in _COCO_YEARS)), [])


def search(root: Path | None, *names: str) -> list[Path]:
  folders = [root / name for name in _FOLDERS] if root else []
  places = ([f / name for f in folders if (f / name).is_file()] for name in names)
  return [paths[0] for paths in places if paths]


def _lists(root: Path | None, names: dict[str, str]) -> dict[str, Path]:
  lists = {split: path for split, x in names.items() for path in search(root, x)}
  if 0 < len(lists) < len(names):
    raise UserError(
      f"Found {some(lists.values())} alone. Splits need all of {some(names.values())}."
    )
  return lists


def _find_coco(root: Path) -> list[Path]:
  return search(root, "dataset_coco.json") or coco_annotations(root)


def _find_flickr(root: Path) -> list[Path]:
  found = search(root, *_FLICKR_8K)[:1] + search(root, *_FLICKR_30K)[:1]
  return _only_one(root, found)


def _find_table(root: Path) -> list[Path]:
  inside = _files.children(root) + _files.children(root / "annotations")
  files = [path for path in inside if not path.name.startswith((".", "~$"))]
  tables = [x for x in files if x.suffix.lower() in table.SUFFIXES and x.is_file()]
  workbooks = [path for path in files if path.suffix.lower() in table.WORKBOOKS]
  if readable := list(filter(table.has_columns, tables)):
    named = (
      [x for x in own if x.stem.lower() == "captions"] for own in (tables, workbooks)
    )
    return _only_one(root, next(filter(None, named), readable))
  if _find_coco(root) or search(root, *_FLICKR_8K[:2], *_FLICKR_30K[:2]):
    return []
  # Reading the likeliest one will say what is wrong with it.
  tables = [x for x in tables if x.suffix != ".txt" or "caption" in x.name.lower()]
  others = (x for x in files if x.suffix.lower() in (*table.WORKBOOKS, ".json"))
  return _only_one(root, tables or list(others))


def _only_one(root: Path, found: list[Path]) -> list[Path]:
  if len(found) > 1:
    raise UserError(
      f"The captions in {root} could be any of {some([x.name for x in found])}. Name "
      "one with --config.data.captions=FILE."
    )
  return found
