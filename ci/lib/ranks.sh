# Running a program as several ranks, which meet through files in HARNESS_FOLDER. It needs script.sh.
export HARNESS_FOLDER=$scratch/job
# The ranks keep their calibrations here, and not in the user's cache.
ranks_cache=$scratch/cache

# expect_lines COUNT PATTERN requires so many lines of the last job's output to match.
expect_lines() {
  [ "$(cat "$HARNESS_FOLDER"/output-* | grep -cE "$2")" = "$1" ] || fail "not $1 lines with: $2" "$HARNESS_FOLDER"/output-*
}

# run_ranks COUNT COMMAND... requires every rank to exit with 0 and to find nothing wrong.
run_ranks() {
  local ranks=$1 rank process processes=() has_failed=false
  shift
  echo "$ranks ranks on ${GENEVER_LINK:-auto}: ${*##*/}"
  rm -rf "$HARNESS_FOLDER"
  mkdir "$HARNESS_FOLDER"
  for ((rank = 0; rank < ranks; rank++)); do
    XDG_CACHE_HOME=$ranks_cache RANK=$rank WORLD_SIZE=$ranks NCCL_DEBUG=INFO \
      timeout -s KILL 120 "$@" >"$HARNESS_FOLDER/output-$rank" 2>&1 &
    processes+=($!)
  done
  for process in "${processes[@]}"; do wait "$process" || has_failed=true; done
  if $has_failed; then fail "a rank did not exit with 0" "$HARNESS_FOLDER"/output-*; fi
  expect_lines "$ranks" '^wrong: 0$'
}
