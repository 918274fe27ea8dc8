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

# micromamba fetches Bazel and the toolchains. If there is none, py-rattler installs it from conda-forge.
enter_micromamba() {
  local prefix="$PWD/.venvs/tools/micromamba"
  export PATH="$PATH:$prefix/bin"
  if ! command -v micromamba >/dev/null; then
    (enter_venv rattler && pip install --quiet py-rattler && python scripts/install_micromamba.py "$prefix")
  fi
}

# Puts conda-forge's build of a program on PATH. It takes the package's name and version, and the program's name if that
# is another.
enter_conda_tool() {
  local prefix="$PWD/.venvs/tools/$1-$2"
  export PATH="$prefix/bin:$PATH"
  enter_micromamba
  if [ ! -x "$prefix/bin/${3:-$1}" ]; then
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$1=$2"
  fi
}

enter_bazel() {
  enter_conda_tool bazel "$(cat .bazelversion)"
}
