# Sourced by the other scripts. `use_environment FOLDER EXTRAS` makes a virtual environment with the project in it, and
# puts it on the PATH. PYTHON chooses the interpreter.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE  # Every host that a test starts would compile JAX anew.

use_environment() {
    local folder=$1 extras=$2 python=${PYTHON:-python3}
    if [ ! -x "$folder/bin/uv" ]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "This needs Python 3.11 or newer. Set PYTHON to one." >&2
            exit 1
        }
        echo "Setting up $folder ..." >&2
        "$python" -m venv "$folder"
        "$folder/bin/python" -m pip install -q uv
    fi
    export PATH="$folder/bin:$PATH"
    uv pip install -q -p "$folder/bin/python" -e "$root[$extras]"
}
