#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'TEXT'
Runs sgcap on every worker of a spot TPU VM, and again after each preemption.

  tools/launch_tpu.sh --name=NAME --zone=ZONE --type=v5litepod-16 --version=RUNTIME \
    [--attempts=20] [--packages_before=TIME] [--dry-run] -- --config=configs/coco.py \
    --workdir=gs://BUCKET/run --config.data.dir=gs://BUCKET/prepared ...
  tools/launch_tpu.sh --name=NAME --zone=ZONE --stop

It makes the TPU if there is none, installs this checkout, shows the log and exits with
the job's status. It leaves the TPU running. The job outlives this script: the same
command attaches to it again, and --stop has it save and end.
Every attempt installs the packages that were the newest at --packages_before, a time
such as 2026-12-31T12:00:00Z. By default that is when this script starts.
--dry-run prints the commands of one attempt and runs none.
TEXT
}

fail() {
  echo "Error: $*" >&2
  exit 1
}

name='' zone='' type='' version='' attempts=20 dry_run='' stop=''
packages_before=$(date -u +%Y-%m-%dT%H:%M:%SZ)
while (($#)); do
  case $1 in
    --name=* | --zone=* | --type=* | --version=* | --attempts=* | --packages_before=*)
      key=${1%%=*}
      printf -v "${key#--}" %s "${1#*=}"
      ;;
    --dry-run) dry_run=1 ;;
    --stop) stop=1 ;;
    -h | --help) usage && exit ;;
    --) shift && break ;;
    *) fail "$1 is not an option. Write --name=VALUE, and sgcap's flags after --." ;;
  esac
  shift
done
needed=(name zone)
[[ $stop ]] || needed+=(type version)
for key in "${needed[@]}"; do
  [[ ${!key} ]] || fail "--$key is needed. See --help."
done
[[ $attempts =~ ^[1-9][0-9]*$ ]] || fail "--attempts must be a positive number."
[[ $packages_before =~ ^[0-9]{4}(-[0-9]{2}){2}T([0-9]{2}:){2}[0-9]{2}Z$ ]] ||
  fail "--packages_before must be a time in UTC, such as 2026-12-31T12:00:00Z."
# gcloud would read an @ or a colon as part of an address.
[[ $name =~ ^[A-Za-z0-9][A-Za-z0-9_-]*$ ]] ||
  fail "--name must be letters and digits, with - or _ between."
[[ $type != tpu7x* ]] || fail "gcloud's tpu-vm commands cannot make a TPU7x."

# As in sgcap, the last of a flag counts, and a space may stand for the =.
for flag in --workdir --config.data.dir; do
  value='' before=''
  for argument; do
    [[ $argument == "$flag="* ]] && value=${argument#*=}
    [[ $before == "$flag" ]] && value=$argument
    before=$argument
  done
  [[ $stop || $value == gs://?* ]] ||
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

# on WORKERS JOB VERB [ARGUMENT...]. Without the probes, ssh would not notice a worker
# that vanishes.
on() {
  tpu ssh "$name" "--worker=$1" --ssh-flag=-oServerAliveInterval=30 \
    "--command=$(quoted bash "sgcap-launch/$2/tpu_worker.sh" "${@:3}")"
}

# As `on`, for the verbs that answer with "sgcap WHAT VALUE". Sets `answers`.
ask() {
  answers=''
  if [[ $dry_run ]]; then
    on "$@"
  else
    answers=$(on "$@" | sed -n 's/^sgcap [a-z]* //p')
  fi
}

# Empty if there is no such TPU. Unlike `describe`, `list` fails only on a real error.
state() {
  [[ $dry_run ]] || tpu list '--format=value(name.basename(),state)' |
    awk -v "name=$name" '$1 "" == name { print $2 }'
}

# gcloud copies to several workers only with its key in the agent, if an agent holds any.
# An agent of our own leaves the user's as it is, and asks for a passphrase only once.
load_key() {
  local key=~/.ssh/google_compute_engine fingerprint
  if [[ ! -e $key && ! -e $key.pub ]]; then # gcloud would make the same, but later.
    [[ -d ~/.ssh ]] || mkdir -m 700 ~/.ssh
    ssh-keygen -q -t rsa -N '' -f "$key" || return
  fi
  [[ -e $key && -e $key.pub ]] || return
  fingerprint=$(ssh-keygen -lf "$key" | cut -d ' ' -f 2) || return
  [[ $(ssh-add -l 2>/dev/null) != *"$fingerprint"* ]] || return 0
  agent=$(ssh-agent -s) || return
  eval "$agent" >/dev/null
  ssh-add -q "$key"
}

# Sets `job` to the one that runs on the TPU, which is a new one if none did.
begin() {
  local new
  new=$(date -u +%Y%m%d-%H%M%S)-$$-$attempt.$checksum
  rm -rf "$scratch/sgcap-launch"
  mkdir -p "$scratch/sgcap-launch/$new" &&
    cp "$scratch"/{source.tar.gz,tpu_worker.sh,packages_before} \
      "$scratch/sgcap-launch/$new" &&
    tpu scp --recurse "$scratch/sgcap-launch" "$name:" --worker=all &&
    ask 0 "$new" running || return
  if [[ ! $answers ]]; then
    echo "Installing with --packages_before=$packages_before." >&2
    on all "$new" install --distributed "$@" && ask 0 "$new" claim || return
  fi
  [[ $dry_run ]] && answers=$new
  job=${answers##*$'\n'}
  if [[ $job != "$new" ]]; then
    [[ $job == *."$checksum" ]] ||
      fail "$name runs a job with other arguments. Wait for it, or end it with --stop."
    echo "Attaching to the job that runs on $name. It keeps the code it began with." >&2
  fi
}

# Shows the log until the job ends. Sets `status` to the highest of the workers', or to
# "lost" if one has none. gcloud's own status cannot tell the job's faults from its own.
follow() {
  on all "$job" follow && ask all "$job" status || return
  status=$(sort -n <<<"$answers" | tail -n 1)
  [[ $answers != *lost* ]] || status=lost
  [[ $dry_run ]] && exit
  [[ $status ]]
}

finish() {
  [[ ! $agent ]] || ssh-agent -k >/dev/null || true
  rm -rf "$scratch"
  [[ $dry_run || ! $is_billed ]] || echo "$name is billed until you delete it." >&2
}

scratch=$(mktemp -d) agent='' is_billed='' job=''
trap finish EXIT
trap '[[ ! $job ]] || echo "The job goes on. The same command attaches to it." >&2
exit 130' INT
[[ $dry_run ]] || load_key ||
  fail "No ssh-agent could be given ~/.ssh/google_compute_engine. Check that key and" \
    "its .pub, and run ssh-add on it if it has a passphrase."

if [[ $stop ]]; then
  on all current stop || fail "$name has had no job, or cannot be reached."
  is_billed=1
  exit
fi

checksum=$(printf '%s\0' "$@" | cksum | cut -d ' ' -f 1)
cp "$(dirname "$0")/tpu_worker.sh" "$scratch"
echo "$packages_before" >"$scratch/packages_before"
tar -czf "$scratch/source.tar.gz" -C "$(dirname "$0")/.." --exclude=__pycache__ \
  sgcap_jax configs pyproject.toml requirements.txt README.md

now=$(state)
for ((attempt = 1; attempt <= attempts; attempt++)); do
  while [[ $now == *ING ]]; do # CREATING, REPAIRING, DELETING and the like
    echo "Waiting, as $name is $now." >&2
    sleep 30
    now=$(state) || now=unreachable
  done
  if [[ $now == PREEMPTED || $now == TERMINATED ]]; then
    if tpu delete "$name"; then now=''; else now=unreachable; fi
  fi
  if [[ ! $now ]]; then
    job='' is_billed='' now=READY
    tpu create "$name" "--accelerator-type=$type" "--version=$version" --spot ||
      now=unreachable
  fi

  fault='' status=1
  if [[ $now == READY ]]; then
    is_billed=1
    if [[ ! $job ]] && ! begin "$@"; then
      fault="The job could not be installed or started"
    elif follow; then
      case $status in
        0) echo "Done." >&2 && exit ;;
        lost) job='' ;;
        *) fault="The job ended with status $status" ;;
      esac
    elif (($? == 127)); then # Its folder is gone: the TPU was made anew meanwhile.
      job=''
    fi
  elif [[ $now != unreachable ]]; then
    fail "$name is $now. Start it or delete it."
  fi

  sleep 60 # A preemption takes a while to show.
  now=$(state) || now=unreachable
  if [[ $fault && $now == READY ]]; then
    echo "Error: $fault, and $name was not preempted." >&2
    exit "$status"
  fi
  [[ ! $fault || $now == unreachable ]] || job=''
  [[ $now && $now != PREEMPTED && $now != TERMINATED ]] || is_billed=''
  echo "Attempt $attempt of $attempts got no TPU, or lost it or contact with it." >&2
done
fail "No attempt is left. The same command attaches, or goes on from the last save."
