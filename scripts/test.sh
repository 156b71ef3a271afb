#!/usr/bin/env bash
# Sets up an environment of its own, and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment "${VENV:-$root/.venv}" test
cd "$root"
exec python -m pytest -n 2 --dist worksteal "$@"
