#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'TEXT'
Runs sgcap on every worker of a spot TPU VM, and again after each preemption.

  tools/launch_tpu.sh --name=NAME --zone=ZONE --type=v5litepod-16 --version=RUNTIME \
    [--attempts=20] [--dry-run] -- --config=configs/coco.py \
    --workdir=gs://BUCKET/run --config.data.dir=gs://BUCKET/prepared ...

It makes the TPU if there is none, installs this checkout, and leaves the TPU running
when the job ends. --dry-run prints the commands of one attempt and runs none.
TEXT
}

fail() {
  echo "Error: $*" >&2
  exit 1
}

name='' zone='' type='' version='' attempts=20 dry_run=''
while (($#)); do
  case $1 in
    --name=* | --zone=* | --type=* | --version=* | --attempts=*)
      key=${1%%=*}
      printf -v "${key#--}" %s "${1#*=}"
      ;;
    --dry-run) dry_run=1 ;;
    -h | --help) usage && exit ;;
    --) shift && break ;;
    *) fail "$1 is not an option. Write --name=VALUE, and sgcap's flags after --." ;;
  esac
  shift
done
for key in name zone type version; do
  [[ ${!key} ]] || fail "--$key is needed. See --help."
done
[[ $attempts =~ ^[1-9][0-9]*$ ]] || fail "--attempts must be a positive number."

# As in sgcap, the last of a flag counts, and a space may stand for the =.
for flag in --workdir --config.data.dir; do
  value='' before=''
  for argument; do
    [[ $argument == "$flag="* ]] && value=${argument#*=}
    [[ $before == "$flag" ]] && value=$argument
    before=$argument
  done
  [[ $value == gs://?* ]] ||
    fail "$flag must be in gs://. A worker's disk vanishes when it is preempted."
done

quoted() {
  local word words=() mark="'\\''"
  for word; do
    [[ $word =~ ^[A-Za-z0-9_@%+=:,./-]+$ ]] || word="'${word//\'/$mark}'"
    words+=("$word")
  done
  echo "${words[*]}"
}

run() {
  if [[ $dry_run ]]; then quoted "$@"; else "$@"; fi
}

tpu() {
  run gcloud compute tpus tpu-vm "$@" "--zone=$zone" --quiet
}

# Empty if there is no such TPU. Unlike `describe`, `list` fails only on a real error.
state() {
  [[ $dry_run ]] || tpu list "--filter=name~(^|/)$name\$" '--format=value(state)'
}

# The images' own Python is too old. A job whose connection broke may still be running.
setup="pkill -KILL -f '[s]gcap_jax[.]main'; set -e
rm -rf ~/sgcap-launch/source; mkdir -p ~/sgcap-launch/source; cd ~/sgcap-launch
tar -xzf ~/sgcap-launch.tar.gz -C source
python3 -m pip install -q --upgrade --target installer uv
installer/bin/uv venv -q --allow-existing --python 3.12 venv
installer/bin/uv pip install -q --python venv/bin/python -e './source[tpu]'"
start="cd ~/sgcap-launch/source && ../venv/bin/python -m sgcap_jax.main --distributed"
start+=" $(quoted "$@")"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
archive=$scratch/sgcap-launch.tar.gz
run tar -czf "$archive" -C "$(dirname "$0")/.." --exclude=__pycache__ \
  sgcap_jax configs pyproject.toml requirements.txt README.md

for ((attempt = 1; attempt <= attempts; attempt++)); do
  now=$(state)
  if [[ $now == PREEMPTED || $now == TERMINATED ]]; then
    tpu delete "$name"
    now=''
  fi
  if { [[ $now ]] || tpu create "$name" "--accelerator-type=$type" "--version=$version" --spot; } &&
    tpu scp "$archive" "$name:" --worker=all &&
    tpu ssh "$name" --worker=all "--command=$setup" &&
    tpu ssh "$name" --worker=all "--command=$start"; then
    [[ $dry_run ]] || echo "Done. $name still runs, and is billed until you delete it." >&2
    exit
  fi
  sleep 60 # A preemption takes a while to show.
  if [[ $(state) == READY ]]; then
    fail "The job failed, though $name was not preempted. It still runs, and is billed."
  fi
  echo "Attempt $attempt of $attempts lost its TPU, or got none." >&2
done
fail "No attempt is left. The same command goes on from the last save."
