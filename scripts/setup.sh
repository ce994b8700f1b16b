#!/usr/bin/env bash
# Builds .venv and gives it a Redis or Valkey server. Usage: setup.sh [PYTHON]
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-python3}
[ -x .venv/bin/pip ] && python=.venv/bin/python

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    found=$("$python" --version 2>/dev/null) || found="missing"
    echo "mqrl needs Python 3.11 or later, and $python is $found." >&2
    echo "Install a newer one and name it: make setup PYTHON=python3.12" >&2
    exit 1
fi

if ! "$python" -c 'import sys; sys.exit(sys.version_info >= (3, 15))'; then
    echo "ONNX Runtime and others in constraints.txt have no wheels for $("$python" --version)." >&2
    echo "Name a Python from 3.11 to 3.14: make setup PYTHON=python3.14" >&2
    exit 1
fi

if [ ! -x .venv/bin/pip ] && ! "$python" -m venv .venv; then
    echo "Could not make .venv. On Debian and Ubuntu, install python3-venv first." >&2
    exit 1
fi

echo "Installing Python packages into .venv; the first time takes a few minutes."
# Compiling would take half of the time, and most of these modules are never imported.
pip=(.venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt)
# Alone and first, so that no other package's range chooses a different build of several gigabytes.
"${pip[@]}" "$(grep '^torch==' constraints.txt)"
"${pip[@]}" --editable '.[dev]'

has_server() {
    local name
    for name in valkey-server redis-server .venv/bin/valkey-server .venv/bin/redis-server; do
        [[ $("$name" --version 2>/dev/null) =~ v=([0-9]+) ]] && ((BASH_REMATCH[1] >= 7)) && return 0
    done
    return 1
}

for kind in valkey redis; do
    has_server && exit 0
    if bash scripts/get-server.sh "$kind"; then
        ln -sf "../servers/bin/$kind-server" ".venv/bin/$kind-server"
    fi
done

if ! has_server; then
    echo "warning: no Redis 7 or Valkey server could be installed. Training falls back to a slower" >&2
    echo "built-in one, but the tests need a real one: put valkey-server or redis-server on PATH." >&2
fi
