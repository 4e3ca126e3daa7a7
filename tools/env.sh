# Sourced by the other tools. Sets $root and puts an up-to-date .venv first on PATH.
# Standard output is left to the command that follows.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  local python
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "Rankwise needs Python 3.11 or later; set PYTHON to one." >&2
  return 1
}

update_venv() {
  local wanted python package editable=()
  cd "$root"
  wanted=$(cat tools/{requirements.txt,build_*.py} packages/*/{pyproject.toml,native/*} | cksum)
  [ "$wanted" != "$(cat .venv/built-from 2>/dev/null)" ] || return 0

  echo "Preparing $root/.venv (a few minutes the first time)..."
  if [ ! -x .venv/bin/pip ]; then
    python=$(find_python)
    "$python" -m venv .venv
  fi
  for package in packages/*/; do editable+=(--editable "$package"); done
  .venv/bin/pip install --quiet --requirement tools/requirements.txt
  .venv/bin/pip install --quiet --no-build-isolation "${editable[@]}"
  echo "$wanted" >.venv/built-from
}

(flock 9; update_venv) 9>"$root/.venv.lock" >&2
export PATH="$root/.venv/bin:$PATH"
