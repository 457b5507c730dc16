#!/usr/bin/env bash
# Make .venv, with all that a CPU needs for training and for the tests. `make setup` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

is_312() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; }

if ! is_312 .venv/bin/python; then
    python=
    for candidate in python3.12 python3 python; do
        if is_312 "$candidate"; then python=$candidate; break; fi
    done
    if [[ -z $python ]]; then
        echo "megarl needs Python 3.12, and there is none on PATH." >&2
        echo "Install it (for example: pyenv install 3.12, or uv python install 3.12) and try again." >&2
        exit 1
    fi
    "$python" -m venv --clear .venv
fi

echo "Installing into .venv (about 6 GB, once)"
[[ -x .venv/bin/uv ]] || .venv/bin/python -m pip install --quiet "$(grep '^uv==' requirements.txt)"
# Compiled now, since otherwise each server could take 40 s longer to start.
.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode -r requirements.txt
.venv/bin/uv pip install --quiet --python .venv/bin/python --no-deps -e .
.venv/bin/megarl setup
# Transformer Engine's Python, for tests/rehearsal. In site-packages it would break `import megatron.core`.
.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode --no-deps \
    --target .venv/rehearsal transformer-engine==2.21.0
# For the test of background saves. The wheel asks for glibc 2.39, but its checkpoint writer is plain Python.
.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode --no-deps \
    --target .venv/background --python-platform x86_64-manylinux_2_39 nvidia-resiliency-ext==0.7.1
# Agent libraries, for the gateway's tests. They cannot share an environment with SGLang.
.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python .venv/frameworks
.venv/bin/uv pip install --quiet --python .venv/frameworks/bin/python --compile-bytecode \
    -r tests/agents/frameworks/requirements.txt
