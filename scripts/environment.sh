# Sourced by the other scripts. `install_product EXTRAS` makes the virtual environment in $venv, if need be.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${HARNESS_VENV:-$root/.venv}

find_python() {
  for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "Python 3.11, 3.12 or 3.13 is needed. If yours is not on the PATH, name it: PYTHON=/path/to/python" >&2
  return 1
}

install_product() {
  local extras=$1 stamp=$venv/.installed-${1:-plain} wanted python
  wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  echo "Installing into $venv. This takes a few minutes, once." >&2
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv "$venv"
  fi
  if ! (cd "$root" && "$venv/bin/python" -m pip install -c constraints.txt -e ".${extras:+[$extras]}") \
    >"$venv/install.log" 2>&1; then
    tail -n 20 "$venv/install.log" >&2
    echo "The install failed. All of its output is in $venv/install.log" >&2
    return 1
  fi
  echo "$wanted" | tee "$stamp" >"$venv/.installed-plain"
}
