"""Runs one of the papers' tables over several seeds, beside the published figures.

  python tools/tables.py wang-coco --out=DIR --config.data.root=COCO ...

It writes DIR/TABLE.md and DIR/TABLE.tex. Run again, it goes on where it stopped. Each
--config.KEY=VALUE goes to the rows that have a use for it.
"""

import argparse
import logging
import sys
from collections.abc import Sequence

import config_flags

from sgcap_jax import UserError, papers, tune_process


def _seeds(text: str) -> list[int]:
  return [int(seed) for seed in text.split(",")]


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  parser.add_argument("table", help="docs/papers.md lists them")
  parser.add_argument(
    "--out", default="runs/tables", help="for the runs and the tables"
  )
  parser.add_argument(
    "--seeds", type=_seeds, default=[0, 1, 2], help="by default 0,1,2"
  )
  parser.add_argument(
    "--rows", help="only these, as the table spells them, with commas"
  )
  arguments, settings = config_flags.parse(parser, argv)
  chosen = {"seeds": arguments.seeds, "rows": arguments.rows}
  print(papers.table(arguments.table, arguments.out, settings, **chosen), end="")


if __name__ == "__main__":
  tune_process()
  logging.basicConfig(format="%(message)s")
  logging.getLogger("sgcap_jax").setLevel(logging.INFO)
  try:
    main()
  except (UserError, OSError) as error:
    sys.exit(f"Error: {error}")
