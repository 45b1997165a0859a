"""Cross-validates a pixel parser against the frequency baseline and shuffled pixels.

  python tools/parser_folds.py --workdir=DIR --config.data.root=FOLDER [--config.K=V...]

Each image is tested on in one fold. A fold has three runs, each in a folder of its own,
which a second start reuses: the parser, the same with each graph given another image's
photograph, and the frequency baseline, which has the parser's proposals. The figures
go to standard output as JSON: R@50 over all the images, and the parser's lead with its
95% interval, by a paired t-test over them.
"""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence

import config_flags
import numpy as np
from etils.epath import Path

from sgcap_jax import UserError, experiment, metrics

Recalls = Mapping[str, Mapping[str, float]]  # by image id, and then by score


def summary(runs: Mapping[str, Recalls]) -> dict[str, object]:
  """Each kind of run's mean recalls, and the lead of `parser` over the others."""
  ids = list(runs["parser"])
  figures: dict[str, object] = {"images": len(ids)}
  for score in runs["parser"][ids[0]]:
    found = {name: np.array([x[i][score] for i in ids]) for name, x in runs.items()}
    leads = {name: found["parser"] - x for name, x in found.items() if name != "parser"}
    figures[score] = {name: x.mean() for name, x in found.items()} | {
      f"lead over {name}": {
        "difference": x.mean(),
        "interval": metrics.estimate(x).interval,
      }
      for name, x in leads.items()
    }
  return figures


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  parser.add_argument("--workdir", required=True)
  parser.add_argument(
    "--preset", default="small", choices=("small", "detector", "full", "scenes")
  )
  parser.add_argument("--model", default="fusion", help="of configs/parser.py")
  parser.add_argument("--folds", type=int, default=5)
  arguments, given = config_flags.parse(parser, argv)
  if arguments.folds < 2:
    parser.error("--folds must be at least 2.")
  shared = {key: x for key, x in given.items() if not key.startswith("model.")}
  kinds: dict[str, tuple[str, Mapping[str, object]]] = {
    "parser": (arguments.model, given),
    "shuffled": (arguments.model, {**given, "data.shuffle_photos": True}),
    "frequency": ("frequency", shared),
  }

  runs: dict[str, dict[str, Mapping[str, float]]] = {name: {} for name in kinds}
  for fold in range(arguments.folds):
    split = {"data.fold": fold, "data.test_fraction": 1 / arguments.folds}
    for name, (model, settings) in kinds.items():
      folder = Path(arguments.workdir).expanduser() / f"{name}_{fold}"
      config = f"configs/parser.py:{arguments.preset},{model}"
      experiment.train(config, folder, {**settings, **split})
      rows = json.loads((folder / "results/test/per_image.json").read_text())
      runs[name] |= {row.pop("image_id"): row for row in rows}
      print(f"{folder} is done.", file=sys.stderr)
  print(json.dumps(summary(runs), indent=1))


if __name__ == "__main__":
  try:
    main()
  except UserError as error:
    sys.exit(f"Error: {error}")
