# Shared by the scripts, which source it at the top of the checkout.

# Makes and enters the virtual environment .venvs/NAME.
enter_venv() {
  local venv="$PWD/.venvs/$1"
  if [ ! -x "$venv/bin/pip" ]; then
    "${PYTHON:-python3}" -m venv "$venv"
  fi
  export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1
}

need_compiler() {
  if [ -z "${CXX:-}" ] && ! command -v c++ g++ clang++ >/dev/null; then
    echo "mmgp needs a C++ compiler. Install g++, or set CXX." >&2
    exit 1
  fi
}

# Puts conda-forge's build of the pinned Bazel on PATH.
enter_bazel() {
  local tools="$PWD/.venvs/tools" version
  version="$(cat .bazelversion)"
  export PATH="$tools/bazel-$version/bin:$PATH"
  if ! command -v micromamba >/dev/null; then
    echo "The native tests need micromamba, which fetches Bazel and the toolchain. Install it, and put it on PATH." >&2
    exit 1
  fi
  if [ ! -x "$tools/bazel-$version/bin/bazel" ]; then
    micromamba create --quiet --yes --prefix "$tools/bazel-$version" --override-channels --channel conda-forge \
      "bazel=$version"
  fi
}
