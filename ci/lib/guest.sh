# What the scripts share that run in the guest of `ci/soft-roce --pair`. Source it after script.sh.
command -v reset-links >/dev/null || fail "$0 runs only in the Soft-RoCE guest: run ci/test-rdma"
genever=$build/genever
# Soft-RoCE retries for ever at the default count.
export NCCL_IB_RETRY_CNT=3 NCCL_IB_TIMEOUT=17 NCCL_SOCKET_IFNAME=lo

# has FILE PATTERN
has() { grep -qE "$2" "$1" || fail "no line matches: $2" "$1"; }

# is_right FILE LINK RANKS MEMORY
is_right() {
  jq -e "[.link, .ranks, .memory] == [\"$2\", $3, \"$4\"] and (.rows | length > 1 and all(.wrong == 0))" "$1" >/dev/null ||
    fail "expected $2, $3 ranks, $4 memory and no wrong element" "$1"
}

# start_pair ARGUMENTS...
# Starts `genever bench ${benchmark:-all-reduce}` with rank N on rxeN, and if there is a second rail also on its
# device there. Rank 1 is another user, and so counts as another host.
start_pair() {
  local rank as
  pids=()
  rm -f "$TMPDIR"/{out,err}[01]
  port=$((${port:-7700} + 1))
  for rank in 0 1; do
    as=()
    [ $rank = 0 ] || as=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    NCCL_IB_HCA==rxe$rank,rxe$((rank + 2)) timeout -s KILL 240 "${as[@]}" "$TMPDIR/genever" bench "${benchmark:-all-reduce}" "$@" \
      --rank $rank --root 127.0.0.1:$port >"$TMPDIR/out$rank" 2>"$TMPDIR/err$rank" &
    pids+=($!)
  done
}

# end_pair STATUS
end_pair() {
  local pid status
  for pid in "${pids[@]}"; do
    status=0
    wait "$pid" || status=$?
    [ $status = "$1" ] || fail "a rank ended with $status, not $1" "$TMPDIR"/err[01]
  done
}

cp "$genever" "$TMPDIR/genever"
chmod a+rwx "$TMPDIR" /dev/infiniband /dev/infiniband/*
