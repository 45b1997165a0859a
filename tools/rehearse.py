"""Runs `configs/coco.py` briefly on generated files with all of COCO's counts.

  python tools/rehearse.py FOLDER [--images=123287] [--steps=5] [--config.KEY=VALUE]

Generated features and detections stand in for SigLIP's and OWL-ViT's, and all else is
as shipped. It prints the time, peak memory and new disk space of each part. FOLDER
needs 27 GB. Run again, it goes on where it stopped, and a finished part shows only the
cost of starting it.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import config_flags
from benchmark_import import run_sgcap
from benchmarks import generated_coco

_SGCAP = "benchmarks.generated_vision"


def megabytes(folder: Path) -> float:
  return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file()) / 1e6


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  parser.add_argument("folder", type=Path)
  parser.add_argument("--images", type=int, default=generated_coco.IMAGES)
  parser.add_argument("--steps", type=int, default=5, help="of each stage")
  arguments, given = config_flags.parse(parser, argv)
  folder = arguments.folder.resolve() / str(arguments.images)
  if not (root := folder / "coco").exists():
    unfinished = folder / "unfinished"
    generated_coco.write(unfinished, arguments.images)
    unfinished.rename(root)

  settings = {
    "data.root": root,
    "data.dir": folder / "prepared",
    "train.max_steps": arguments.steps,
  }
  parts = {
    "captions and features": ("prepare", {"graphs.source": "none", "train.focus": 0}),
    "detections and graphs": ("prepare", {}),
    "training and scoring": (f"--workdir={folder}/run", {}),
  }
  for name, (command, changes) in parts.items():
    before = megabytes(folder)
    seconds, peak = run_sgcap([command], settings | changes | given, _SGCAP)
    print(
      f"{name}: {seconds:,.0f} s, {peak:,.0f} MB of memory, "
      f"{megabytes(folder) - before:,.0f} MB of disk",
      flush=True,
    )


if __name__ == "__main__":
  main()
