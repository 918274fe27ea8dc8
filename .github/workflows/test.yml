name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1" # PyTorch's wheels would fill the disk.

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room, and install what the tests need
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends nix-bin
      - run: scripts/test

  # MSVC comes from the runner. It is the one tool whose version is not pinned.
  windows:
    runs-on: windows-2022
    timeout-minutes: 180
    defaults:
      run:
        shell: bash
    env:
      MSYS2_ARG_CONV_EXCL: "*" # Bazel's labels are not paths.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Get this version of Bazel, and keep its paths short enough for MSVC
        run: |
          version="$(cat .bazelversion)"
          mkdir "$RUNNER_TEMP/bazel"
          curl --fail --location --output "$RUNNER_TEMP/bazel/bazel.exe" \
            "https://github.com/bazelbuild/bazel/releases/download/$version/bazel-$version-windows-x86_64.exe"
          echo "$RUNNER_TEMP\bazel" >> "$GITHUB_PATH"
          echo "startup --output_base=D:/b" > "$USERPROFILE/.bazelrc"
      - name: Pin the CUDA builds of torch that are not pinned yet
        run: python scripts/pin_torch.py msvc
      - name: Build and test with Bazel
        run: bazel test --config=msvc --define=one_unit=1 //components/... //tests/support/stand_in:all
      - name: Make the wheel
        run: |
          pip install --requirement requirements-release.txt
          python scripts/release.py
      - name: Install it beside a CUDA build of torch
        run: |
          pip install torch==2.14.1 --index-url https://download.pytorch.org/whl/cu130
          pip install "$(echo dist/*.whl)[dashboard]" pytest httpx numpy
      - name: Test the wheel
        run: |
          MMGP_STAND_IN="$(bazel info --config=msvc bazel-bin)/tests/support/stand_in"
          export MMGP_STAND_IN
          pytest --override-ini "pythonpath=. tests/support" tests/windows tests/telemetry/test_portable.py
          for library in oom_error ram_alloc vmm_backend pager; do python -m mmgp.native.trial "$library"; done
          mmgp demo
      - uses: actions/upload-artifact@v4
        with:
          name: windows-wheel
          path: |
            dist/*.whl
            bazel/torch/lock.bzl
      - name: Build with pip and MSVC instead
        run: |
          pip install --force-reinstall --no-deps dist/*.tar.gz
          pip install nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88
          python -m mmgp.allocator.build
          for library in oom_error ram_alloc vmm_backend pager; do python -m mmgp.native.trial "$library"; done
