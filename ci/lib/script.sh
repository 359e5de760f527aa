# The start of each test script: strict mode, the repository's root as the working directory, and these names.
#
#   $target    cargo's target directory
#   $build     the folder with the debug build of the command and the library
#   $scratch   a folder that is removed at exit
set -euo pipefail
shopt -s inherit_errexit
script=$(realpath "$0")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
build=$target/debug
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step() { echo "-- $1 (at $SECONDS s)"; }

# fail MESSAGE [FILE...] prints the files, and ends the script.
fail() {
  if [ $# -gt 1 ]; then cat "${@:2}" >&2; fi
  echo "FAILED: $1" >&2
  exit 1
}

# Installs those of the Debian packages that are missing. That needs root. Returns 1 if it cannot.
install_packages() {
  local package missing=()
  for package; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} != 0 ] || return 0
  [ $EUID = 0 ] || return 1
  apt-get -qq update || true
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}
