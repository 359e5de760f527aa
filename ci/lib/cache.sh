# Keeping what a script compiles until its sources change. It needs script.sh.

# cached NAME BUILDER INPUT...
#
# Prints the folder target/ci/NAME, after `BUILDER FOLDER` has filled it if it was out of date. It is out of date
# once a file in an INPUT has changed, or the calling script, the C++ compiler or the versions in ci/fetch.
cached() {
  local folder=$target/ci/$1 builder=$2 digest
  digest=$({
    g++ --version
    cat "$script"
    find ci/fetch "${@:3}" -type f -not -path '*/__pycache__/*' -print0 | sort -z | xargs -0 sha256sum
  } | sha256sum)
  mkdir -p "$target/ci"
  {
    flock 9
    # The digest is written last, so a build that failed or was interrupted is repeated.
    if [ "$(cat "$folder/.digest" 2>/dev/null)" != "$digest" ]; then
      echo "Building $1" >&2
      rm -rf "$folder"
      mkdir "$folder"
      "$builder" "$folder" >&2
      echo "$digest" >"$folder/.digest"
    fi
  } 9>"$folder.lock"
  echo "$folder"
}
