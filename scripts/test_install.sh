#!/usr/bin/env bash
# Installs the committed project outside the checkout and runs the demo there: from a wheel with no extras, and from a
# git URL with all of them. Needs uv on the PATH, as scripts/environment.sh puts it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
uv build -q --wheel --out-dir dist "$root"

install() {
    uv venv -q -p "${PYTHON:-python3}" "$1"
    uv pip install -q -p "$1" "$2"
    "$1/bin/python" -c 'import importlib.util as u; assert not (u.find_spec("tensorflow") or u.find_spec("torch"))'
    env -u PYTHONDONTWRITEBYTECODE "$1/bin/input-pipeline" demo | tail -n 1
}

install bare dist/*.whl
if message=$(bare/bin/input-pipeline converge 2>&1) || [[ $message != *'pip install ".[converge]"'* ]]; then
    echo "A missing extra must name its install command, but the output was: $message" >&2
    exit 1
fi
install full "input-pipeline[all] @ git+file://$root"
full/bin/python -c 'import gigatoken, input_pipeline.example_trainer'
