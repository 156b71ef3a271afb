#!/usr/bin/env bash
# Sets up an environment of its own, and runs the demo.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment "${VENV:-$root/.venv}" fast
exec input-pipeline demo "$@"
