"""Damages a run's graphs at evaluation, and plots its score against the share damaged.

  python tools/corruption.py --workdir=DIR --out=curve.svg [--config.KEY=VALUE ...]

The figures go to standard output as JSON. Each point is an `sgcap evaluate` with a
folder of its own, which a second start reuses.
"""

import argparse
import json
import sys
from collections.abc import Sequence

import config_flags
from etils.epath import Path

from sgcap_jax import UserError, experiment, metrics

_LEGEND = {
  "drop": "relations dropped",
  "rewire": "relations rewired",
  "predicates": "predicates swapped",
  "labels": "labels swapped",
  "shuffle": "graphs swapped",
}


def _shares(text: str) -> list[float]:
  shares = sorted({0.0, *map(float, text.split(","))})
  if not all(0 <= share <= 1 for share in shares):
    raise argparse.ArgumentTypeError("they must be from 0 to 1")
  return shares


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  parser.add_argument("--workdir", required=True)
  parser.add_argument("--out", required=True, help="an .svg file")
  parser.add_argument("--split", default="test")
  parser.add_argument("--metric", default="CIDEr", help="or Bleu_4, SPICE and so on")
  parser.add_argument(
    "--kinds", default=",".join(_LEGEND), help="by default %(default)s"
  )
  parser.add_argument("--rates", type=_shares, default="0.25,0.5,0.75,1")
  arguments, given = config_flags.parse(parser, argv)
  metric, kinds = arguments.metric, arguments.kinds.split(",")
  if not arguments.out.lower().endswith(".svg"):
    raise UserError(f"--out is {arguments.out}, but its name should end in .svg.")
  for flag, values, known in (
    ("--metric", [metric], metrics.SCORES),
    ("--kinds", kinds, _LEGEND),
  ):
    if odd := [value for value in values if value not in known]:
      raise UserError(f"{flag} has {odd[0]!r}; choose one of: {', '.join(known)}.")
  if (run := experiment.open(arguments.workdir)).config.get(
    "graphs.source", "none"
  ) == "none":
    raise UserError(f"{run.workdir} was trained without graphs.")

  def score(kind: str, rate: float) -> float:
    settings = given | {"evaluate.metrics": metric}
    settings |= {f"graphs.corrupt.{kind}": rate} if rate else {}
    scores = experiment.open(run, settings).scores(arguments.split)
    if metric not in scores:
      raise UserError(
        f"{metric} cannot run: {', '.join(scores['unavailable'].values())}."
      )
    print(f"{kind} {rate:g}: {scores[metric]:.4f}", file=sys.stderr)
    return scores[metric]

  whole = (0.0, score("none", 0))
  curves = {
    kind: [whole, *((rate, score(kind, rate)) for rate in arguments.rates[1:])]
    for kind in kinds
  }
  lines = {_LEGEND[kind]: points for kind, points in curves.items()}
  chart = experiment.plot(lines, "Share damaged", f"{metric}, {arguments.split} split")
  (out := Path(arguments.out).expanduser()).parent.mkdir(parents=True, exist_ok=True)
  out.write_text(chart, "utf-8")
  print(json.dumps(curves))


if __name__ == "__main__":
  try:
    main()
  except UserError as error:
    sys.exit(f"Error: {error}")
