#!/usr/bin/env bash
# Installs MaxText 0.2.7 for CPU, with this project, into the Python 3.12 environment in the folder $1.
# Further arguments are more packages, such as google-tunix==0.1.8.
# MaxText's own extras would bring TensorFlow and the TPU libraries.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python="$1/bin/python"
install() { if command -v uv >/dev/null; then uv pip install -q -p "$python" "$@"; else "$python" -m pip install -q "$@"; fi; }
install --no-deps maxtext==0.2.7
# Flax 0.12.12 cannot be imported with JAX 0.12.2.
install -e "$root[test]" "jax<0.12.2" ml_collections transformers omegaconf flax google-cloud-storage pillow \
    etils pathwaysutils aqtp qwix tokamax drjax chex jaxtyping ml-goodput-measurement tensorboardx \
    cloud-accelerator-diagnostics jsonlines immutabledict sympy "${@:2}"
