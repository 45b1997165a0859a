#!/usr/bin/env bash
# What launch_tpu.sh runs on a TPU's workers, from the job's own folder in ~/sgcap-launch.
# gcloud repeats a command whose connection broke, so each of these may run twice.
set -euo pipefail

cd "$(dirname "$0")"
current=../current # A link to the job that this worker started last.

# A lock says that a job lives. Unlike a process number, it does not outlast a reboot.
is_alive() {
  [[ -d $1 ]] && ! flock --shared --nonblock "$1/alive" true
}

name_running() {
  if is_alive $current; then echo "sgcap job $(readlink $current)"; fi
}

install() {
  exec 9>installing
  flock 9
  [[ ! -e arguments ]] || return 0
  mkdir -p source
  tar -xzf source.tar.gz -C source
  # The images' own Python is too old.
  python3 -m pip install -q --upgrade --target installer uv
  installer/bin/uv venv -q --allow-existing --python 3.12 venv
  installer/bin/uv pip install -q --python venv/bin/python \
    --exclude-newer "$(<packages_before)" -e './source[tpu]'
  printf '%s\0' "$@" >arguments.partial
  mv arguments.partial arguments
}

# The caller holds ../starting, as descriptor 9. The job inherits the lock on 8.
start() (
  exec 8>alive
  flock 8
  ln -sfn "${PWD##*/}" $current
  touch out log
  setsid bash tpu_worker.sh supervise </dev/null >>out 2>>log 9>&- &
)

supervise() {
  local arguments status=0
  mapfile -d '' arguments <arguments
  trap : TERM # Stay to note how the trainer ends.
  (
    echo $BASHPID >pid
    cd source
    exec ../venv/bin/python -u -m sgcap_jax.main "${arguments[@]}"
  ) || status=$?
  echo $status >status
}

# Worker 0 decides for all which job runs: this one, unless another was quicker.
claim() {
  exec 9>../starting
  flock 9
  if [[ ! -e log ]]; then
    name_running | grep . && return
    start
  fi
  echo "sgcap job ${PWD##*/}"
}

follow() {
  {
    flock 9
    if [[ ! -e log ]]; then
      if is_alive $current; then
        echo "Waiting for this worker's part of an earlier job to end." >&2
        flock --shared $current/alive true
      fi
      start
    fi
  } 9>../starting
  flock --shared alive true >/dev/null 2>&1 &
  tail --lines=200 --follow --sleep-interval=0.1 --pid=$! log >&2
  cat out
}

case ${1-} in
  install | supervise | claim | follow) "$@" ;;
  running) name_running ;;
  status) echo "sgcap status $(grep -s . status || echo lost)" ;;
  stop) if is_alive .; then kill -TERM "$(<pid)"; fi ;;
  *) echo "Error: this is for launch_tpu.sh to run." >&2 && exit 2 ;;
esac
