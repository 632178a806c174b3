#!/usr/bin/env bash
# Installs those Debian or Ubuntu packages of the named groups (build, test, lint, docs) that are missing.
set -euo pipefail

declare -A groups=(
  [build]="g++ cmake ninja-build libeigen3-dev libfmt-dev nlohmann-json3-dev libcli11-dev"
  [test]="ccache libgtest-dev libgmock-dev libboost-context-dev openmpi-bin python3-dev python3-venv"
  [lint]="clang-format-22 clang-tidy-22"
  [docs]="doxygen universal-ctags"
)
wanted=()
for group in "$@"; do
  read -ra packages <<<"${groups[$group]}"
  wanted+=("${packages[@]}")
done

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu, so nothing is installed. The build needs the equivalents of: ${wanted[*]}"
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "There is no sudo. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo "${as_root[@]}")
fi
echo "Installing missing packages: ${missing[*]}"
# One broken source among many fails the update, and need not stop the installation.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
