#!/usr/bin/env bash
# Installs the last commit as a wheel and from a git URL, each into a new environment, and uses it
# from outside the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# A clone holds no untracked file or stale build that could make up for what the package lacks.
git clone --quiet "$repository" source
cp source/examples/demo.py source/tests/install/first_use.py source/requirements-dev.txt .

install_and_use() {
    local name=$1 requirement=$2
    echo "== $name"
    "${PYTHON:-python3}" -m venv "$name"
    # As constraints, the pins choose versions and bring in nothing that the package omits.
    "$name/bin/pip" install --quiet --no-compile --constraint requirements-dev.txt "$requirement"
    export FUSEWRIGHT_CACHE_DIR="$scratch/$name/cache"
    "$name/bin/python" demo.py
    "$name/bin/python" first_use.py source/src/fusewright
    "$name/bin/fusewright" doctor
    rm -rf "$name"
}

"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir dist ./source
install_and_use wheel dist/fusewright-*.whl
install_and_use git "git+file://${repository// /%20}"
echo "Both installs work."
