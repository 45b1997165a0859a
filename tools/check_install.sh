#!/usr/bin/env bash
# Installs the package into a fresh environment outside the checkout, and uses it there:
# the demo, then `export`, `caption`, `report` and the Python API.
#
#   tools/check_install.sh wheel|git [--config.KEY=VALUE ...]
#
# `git` installs the last commit. $PYTHON chooses the interpreter.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
kind=${1:-}
if [[ $kind != wheel && $kind != git ]]; then
  echo "usage: $0 wheel|git [--config.KEY=VALUE ...]" >&2
  exit 2
fi
shift

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export TFDS_DATA_DIR=$scratch/data
"${PYTHON:-python3}" -m venv venv

source=git+file://$checkout
if [[ $kind == wheel ]]; then
  mkdir source # In the checkout, a stale build/ would leak into the wheel.
  cp -R "$checkout"/{sgcap_jax,configs,pyproject.toml,requirements.txt,README.md,LICENSE} source
  venv/bin/pip wheel -q --no-deps --wheel-dir=dist ./source
  rm -rf source
  source=$(echo dist/*.whl)
fi
venv/bin/pip install -q --no-compile "$source"

venv/bin/sgcap --config=configs/demo.py --workdir=run "$@"
photo=$(find data -name '*.png' -print -quit)
venv/bin/sgcap --version
venv/bin/sgcap export --workdir=run --out=model
venv/bin/sgcap caption --workdir=model --draw=drawn "$photo"
venv/bin/sgcap report --workdir=run --out=report.html
ls drawn/*.png report.html
venv/bin/python - "$photo" <<'PYTHON'
import sys

from sgcap_jax import experiment, inference

run = experiment.train(experiment.load_config("run/config.json"), "run")
batch = next(experiment.open("run").batches("val", batch_size=8))
print(run.scores("test")["CIDEr"], run.vocabulary.decode(batch.captions[0, 0]))
print(inference.load("run")(sys.argv[1], count=3).captions)
PYTHON
