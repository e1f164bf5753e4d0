#!/usr/bin/env bash
# Written by gen-ensemble. Change the spec and build again, rather than editing this file.
#
# Usage: entrypoint.sh [ROOT] [tritonserver flags]
# With AIP_STORAGE_URI set, the repository is fetched from there into ROOT.
#
#   GEN_ENSEMBLE_CONTROL       none (the default), poll or explicit. The last two serve what `publish` writes.
#   GEN_ENSEMBLE_REPOSITORY    the folder or gs:// URL that those two watch, in place of ROOT
#   GEN_ENSEMBLE_POLL_SECONDS  how often poll looks (Triton's default is 15)
#   GEN_ENSEMBLE_METRICS       true (the default) or false: Prometheus metrics on port 8002
set -euo pipefail

fail() {
  printf 'error: %s\n  %s\n' "$1" "$2" >&2
  exit 2
}

control=${GEN_ENSEMBLE_CONTROL:-none}
modes=()
case $control in
  none) ;;
  poll) modes=(--model-control-mode=poll) ;;
  explicit) modes=(--model-control-mode=explicit '--load-model=*') ;;
  *) fail "GEN_ENSEMBLE_CONTROL is '$control'" "Set it to none, poll or explicit." ;;
esac
if [[ $control == poll && -n ${GEN_ENSEMBLE_POLL_SECONDS:-} ]]; then
  [[ $GEN_ENSEMBLE_POLL_SECONDS =~ ^[1-9][0-9]{0,5}$ ]] ||
    fail "GEN_ENSEMBLE_POLL_SECONDS is '$GEN_ENSEMBLE_POLL_SECONDS'" "Set it to a whole number, from 1 to 999999."
  modes+=("--repository-poll-secs=$GEN_ENSEMBLE_POLL_SECONDS")
fi
case ${GEN_ENSEMBLE_METRICS:-true} in
  true) ;;
  false) modes+=(--allow-metrics=false) ;;
  *) fail "GEN_ENSEMBLE_METRICS is '$GEN_ENSEMBLE_METRICS'" "Set it to true or false." ;;
esac

baked=/models
root=$baked
if [[ $# -gt 0 && $1 != -* ]]; then
  root=$1
  shift
fi
root=${GEN_ENSEMBLE_REPOSITORY:-$root}
[[ $root == /* || $root == gs://* ]] || root=$PWD/$root
root=${root%/}

if [[ $control != none ]]; then
  [[ -z ${AIP_STORAGE_URI:-} ]] ||
    fail "AIP_STORAGE_URI asks for a copy, which $control mode never makes" "Set GEN_ENSEMBLE_REPOSITORY instead."
  # A publish that was cut short leaves a step that cannot load.
  modes+=(--exit-on-error=false)
elif [[ -n ${GEN_ENSEMBLE_REPOSITORY:-} || $root == gs://* ]]; then
  fail "nothing would watch $root" "Set GEN_ENSEMBLE_CONTROL to poll or explicit. To fetch one build, set AIP_STORAGE_URI."
fi

# As process 1, bash would ignore SIGTERM for the length of a download.
trap 'jobs -p | xargs -r kill; exit 143' TERM INT
answer=$(mktemp)
python3 -B "$(dirname "${BASH_SOURCE[0]}")/container/startup.py" "$root" "$baked" "$control" >"$answer" &
wait $!
entry=$(<"$answer")
rm "$answer"
trap - TERM INT

# Triton hands a Python model's path to a shell unquoted, so such a root is reached through a link.
served=$root
scripts=("$root"/*/*/model.py /opt/tritonserver/backends/*/model.py)
if [[ $root == /*[^A-Za-z0-9_./-]* && ( $control != none || -f ${scripts[0]} || -f ${scripts[-1]} ) ]]; then
  served=$(mktemp -d /tmp/triton.XXXXXX)/models
  ln -s "$root" "$served"
fi

flags=("--model-repository=$served")
if [[ -f $root/ps.json ]]; then
  flags+=("--backend-config=hugectr,ps=$root/ps.json")
fi
if [[ -n ${AIP_MODE:-} ]]; then
  flags+=("--vertex-ai-default-model=${entry:-deepfm_ens}")
fi
exec tritonserver "${flags[@]}" "${modes[@]}" "$@"
