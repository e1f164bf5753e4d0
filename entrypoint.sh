#!/usr/bin/env bash
# Written by gen-ensemble. Change the spec and build again, rather than editing this file.
#
# Usage: entrypoint.sh [ROOT] [tritonserver flags]
# With AIP_STORAGE_URI set, the repository is fetched from there into ROOT.
#
#   GEN_ENSEMBLE_CONTROL        none (the default), poll or explicit. The last two serve what `publish` writes.
#   GEN_ENSEMBLE_REPOSITORY     the folder or gs:// URL that those two watch, in place of ROOT
#   GEN_ENSEMBLE_POLL_SECONDS   how often poll looks (the default is 15)
#   GEN_ENSEMBLE_CONTROL_TOKEN  the secret that opens model control, which `publish --url` needs in explicit mode
#   GEN_ENSEMBLE_METRICS        true (the default) or false: Prometheus metrics on port 8002
set -euo pipefail

# Python would otherwise change the locale that Triton inherits.
export PYTHONCOERCECLOCALE=0
# The program is a zip file of plain Python source, which `unzip` shows.
exec python3 -B "$(dirname "${BASH_SOURCE[0]}")/container/entrypoint.pyz" start /models deepfm_ens "$@"
