"""The tables of the two papers, as they print them: scores times 100."""

from typing import NamedTuple

_LI = (
  *(f"Bleu_{n}" for n in (1, 2, 3, 4)),
  "METEOR",
  "ROUGE_L",
  "CIDEr",
  "SPICE",
  "WMD",
)
_WANG = ("Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")


class Table(NamedTuple):
  title: str
  config: str
  data: str
  splits: tuple[int, int, int]  # images to train on, validate and test
  metrics: tuple[str, ...]
  rows: dict[str, tuple[float, ...]]  # empty where the paper gives only a plot


TABLES = {
  "li-vg-coco": Table(
    "Li and Jiang 2019, VG-COCO",
    "li2019",
    "vg-coco",
    (33_848, 2000, 2000),
    _LI,
    {
      "NIC": (64.0, 44.1, 30.2, 20.7, 20.1, 46.3, 63.4, 13.4, 10.6),
      "Obj": (67.8, 48.8, 34.6, 25.5, 21.9, 49.1, 80.1, 15.6, 11.7),
      "Rel (LSTM)": (69.3, 51.5, 36.8, 26.0, 23.8, 50.9, 85.9, 16.8, 12.2),
      "Rel (max)": (68.9, 51.2, 36.5, 25.8, 23.7, 50.7, 84.9, 16.4, 12.1),
      "Rel (mean)": (69.4, 51.7, 36.9, 26.1, 23.9, 51.0, 86.2, 16.9, 12.2),
      "Obj+Rel-C": (70.1, 52.3, 37.2, 26.1, 24.0, 51.2, 87.3, 17.2, 14.5),
      "Obj+Rel-A": (71.2, 53.3, 38.2, 27.0, 24.4, 51.8, 89.9, 17.5, 14.9),
      "Obj-R+Rel-A": (75.2, 58.3, 45.1, 33.2, 26.2, 55.1, 105.4, 19.4, 17.6),
      "Obj-R+Rel-A+CIDEr": (77.9, 61.5, 46.3, 34.0, 26.7, 55.8, 113.3, 20.1, 18.2),
    },
  ),
  "li-triples": Table(
    "Li and Jiang 2019, VG-COCO, by the number of triples",
    "li2019",
    "vg-coco",
    (33_848, 2000, 2000),
    _LI,
    {"Rel (N=5)": (), "Rel (N=10)": (), "Rel (N=15)": ()},
  ),
  "li-coco": Table(
    "Li and Jiang 2019, COCO",
    "li2019",
    "coco",
    (82_783, 5000, 5000),
    _LI,
    {
      "Obj": (70.1, 52.4, 38.6, 28.4, 23.5, 51.2, 83.6, 17.4, 14.8),
      "Rel": (71.8, 53.6, 42.0, 30.2, 24.0, 52.2, 92.6, 18.6, 15.3),
      "Obj+Rel-A": (73.2, 57.6, 43.2, 32.8, 25.6, 53.4, 96.5, 19.2, 16.2),
      "Obj-R+Rel-A": (76.7, 59.8, 45.3, 33.8, 26.2, 54.9, 110.3, 19.8, 18.0),
      "Obj-R+Rel-A+CIDEr": (79.2, 63.2, 48.3, 36.3, 27.6, 56.8, 120.2, 21.4, 18.6),
    },
  ),
  "wang-coco": Table(
    "Wang, Beck and Cohn 2019, COCO",
    "wang2019",
    "coco",
    (113_287, 5000, 5000),
    _WANG,
    {
      "I": (34.1, 26.5, 55.5, 108.0, 19.9),
      "G ungated": (22.8, 20.6, 46.7, 66.3, 13.5),
      "I+G ungated": (34.2, 26.5, 55.7, 108.2, 20.1),
      "G gated": (22.9, 21.1, 47.5, 70.7, 14.0),
      "I+G gated": (34.5, 26.8, 55.9, 108.6, 20.3),
    },
  ),
  "wang-coco-gt": Table(
    "Wang, Beck and Cohn 2019, MS-COCO-GT",
    "wang2019",
    "coco-gt",
    (33_569, 2108, 2116),
    _WANG,
    {
      "I": (32.0, 25.6, 54.3, 102.2, 19.0),
      "G pred": (17.4, 16.5, 41.3, 49.5, 10.6),
      "G truth": (18.4, 17.9, 42.5, 50.8, 11.2),
      "I+G pred": (32.2, 25.8, 54.4, 103.4, 19.1),
      "I+G truth": (32.5, 26.1, 54.8, 105.2, 19.5),
    },
  ),
}
