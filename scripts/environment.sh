# Sourced by the other scripts. Makes .venv if need be, and activates it.
# shellcheck shell=bash

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "Muster needs Python 3.11 or later; set PYTHON to one." >&2
  return 1
}

# Installs a requirements file, unless this checkout has it already.
install_requirements() {
  local stamp=.venv/$1.installed wanted
  wanted=$(pwd && cat "$1" pyproject.toml)
  [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || return 0
  echo "Installing $1 into .venv" >&2
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement "$1" >&2
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --editable . >&2
  echo "$wanted" >"$stamp"
}

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  python=$(find_python)
  "$python" -m venv --clear .venv
fi
install_requirements requirements.txt
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
