# Runs .ci/run without a GPU: the kernels are compiled by nvcc, and run on the emulator.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      CCACHE_MAXSIZE: 1G
      CCACHE_COMPILERCHECK: content # nvcc is installed anew for each run.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # The Makefile installs all other packages, including LLVM's once their repository is known.
      - name: Install nvcc, and add LLVM's repository
        working-directory: ${{ runner.temp }}
        run: |
          curl -fsSLO https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg --install cuda-keyring_1.1-1_all.deb
          sudo curl -fsSL -o /etc/apt/keyrings/llvm.asc https://apt.llvm.org/llvm-snapshot.gpg.key
          echo 'deb [signed-by=/etc/apt/keyrings/llvm.asc] https://apt.llvm.org/noble/ llvm-toolchain-noble-22 main' |
            sudo tee /etc/apt/sources.list.d/llvm.list
          sudo apt-get update
          # clang's own CUDA headers include one of cuRAND's.
          sudo apt-get install --yes --no-install-recommends cuda-minimal-build-13-0 libcurand-dev-13-0
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"
          echo "CCACHE_DIR=$RUNNER_TEMP/ccache" >>"$GITHUB_ENV"

      - uses: actions/cache/restore@v4
        id: ccache
        with:
          path: ${{ runner.temp }}/ccache
          key: ccache-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ccache-

      - run: .ci/run

      # After a failure too, so that the fix does not compile everything again.
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() && steps.ccache.outcome == 'success' }}
        with:
          path: ${{ runner.temp }}/ccache
          key: ${{ steps.ccache.outputs.cache-primary-key }}

      - uses: actions/upload-artifact@v4
        with:
          name: api-reference
          path: build/docs
          if-no-files-found: error
