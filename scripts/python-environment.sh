#!/usr/bin/env bash
# Makes the virtual environment $1, with PyTorch and the development tools, unless it is up to date.
set -euo pipefail
environment=$1
cd "$(dirname "$0")/.."
[[ $environment/.complete -nt pyproject.toml ]] && exit 0
torch=$(sed -n 's/^torch = \["\(.*\)"\]$/\1/p' pyproject.toml)

echo "Setting up Python in $environment"
python3 -m venv "$environment"
install=("$environment/bin/python" -m pip install --quiet)
"${install[@]}" 'pip>=25.1'
# Without a GPU, the CPU-only build saves gigabytes. Not every network can reach it.
if command -v nvidia-smi >/dev/null ||
  ! "${install[@]}" --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu "$torch" 2>/dev/null; then
  "${install[@]}" "$torch"
fi
"${install[@]}" --group dev
touch "$environment/.complete"
