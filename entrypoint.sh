#!/usr/bin/env bash
# Written by gen-ensemble. Change the spec and build again, rather than editing this file.
#
# Usage: entrypoint.sh [ROOT] [tritonserver flags]
# With AIP_STORAGE_URI set, the repository is fetched from there into ROOT.
set -euo pipefail

baked=/models
root=$baked
if [[ $# -gt 0 && $1 != -* ]]; then
  root=$1
  shift
fi
[[ $root == /* ]] || root=$PWD/$root
root=${root%/}

# As process 1, bash would ignore SIGTERM for the length of a download.
trap 'jobs -p | xargs -r kill; exit 143' TERM INT
answer=$(mktemp)
python3 -B "$(dirname "${BASH_SOURCE[0]}")/container/startup.py" "$root" "$baked" >"$answer" &
wait $!
entry=$(<"$answer")
rm "$answer"
trap - TERM INT

# Triton hands a Python model's path to a shell unquoted, so such a root is reached through a link.
served=$root
scripts=("$root"/*/*/model.py /opt/tritonserver/backends/*/model.py)
if [[ $root == *[^A-Za-z0-9_./-]* && ( -f ${scripts[0]} || -f ${scripts[-1]} ) ]]; then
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
exec tritonserver "${flags[@]}" "$@"
