#!/bin/bash
# Installs a wheel beside PyTorch and trains examples/ddp.py with it, as two ranks on one GPU.
#
#   nccl-tests-harness/gpu/install.sh WHEEL LOGS
#
# Needs a python3 with PyTorch and pip, and nvidia-cuda-mps-control; no network. A run passes only if
# the library's log accounts for the gradients: as bytes on its net table, or as calls that it served.
set -uo pipefail
wheel=$(realpath "${1:?usage: $0 WHEEL LOGS}") logs=$(realpath -m "${2:?usage: $0 WHEEL LOGS}")
example=$(realpath "$(dirname "$0")/../../examples/ddp.py")
scratch=$(mktemp -d) failed=0
mkdir -p "$logs" && cd "$scratch" || exit
unset "${!NCCL_@}" "${!GENEVER_@}" LD_PRELOAD
export CUDA_MPS_PIPE_DIRECTORY=$scratch CUDA_MPS_LOG_DIRECTORY=$logs
trap 'echo "quit -t 3" | timeout 8 nvidia-cuda-mps-control; rm -rf "$scratch"' EXIT

check() { # name command...
  if "${@:2}"; then echo "ok      $1 (at $SECONDS s)"; else echo "FAILED  $1 (at $SECONDS s)" && failed=1; fi
}

# The new environment sees the old one's PyTorch, even if that is a virtual environment too.
install() {
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  local torch='import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])'
  python3 -m venv --without-pip venv || return
  dirname "$(python3 -c "$torch")" >"$(venv/bin/python -c "$packages")/torch.pth"
  python3 -m pip --python venv/bin/python install --no-index "$wheel" >"$logs/pip.txt" 2>&1
}
check "the wheel installs" install
((failed == 0)) || exit 1
PATH=$scratch/venv/bin:$PATH
nvidia-cuda-mps-control -d

doctor() { NCCL_SOCKET_IFNAME=lo timeout -s KILL 30 genever doctor >"$logs/doctor.txt" 2>&1; }

torchrun=(python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2)
# The bytes of the example's gradients. Each of two ranks sends as many in a step.
gradients=$((4 * (2 * 4096 * 1024 + 4096 + 1024)))

train() { # name steps launcher-and-script...
  local folder=$logs/$1 steps=$2 carried served passed
  rm -rf "$folder" && mkdir "$folder"
  NCCL_SOCKET_IFNAME=lo NCCL_RAS_ENABLE=0 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET NCCL_DEBUG_FILE=$folder/nccl-%p.log \
    timeout -k 3 40 "${@:3}" --steps "$steps" >"$folder/output.txt" 2>&1 || return
  carried=$(grep -hoP 'Genever: .* and \K\d+(?= bytes over)' "$folder"/nccl-*.log | awk '{ sum += $1 } END { printf "%.0f", sum }')
  read -r served passed < <(grep -hoP 'served \K\d+ collectives and passed \d+' "$folder"/nccl-*.log |
    awk '{ served += $1; passed += $5 } END { print served + 0, passed + 0 }')
  echo "        $1: Genever served $served calls, passed on $passed and carried $carried bytes; the gradients were $((2 * steps * gradients))"
  [[ $(grep -o 'the weights agree' "$folder/output.txt" | wc -l) == 2 ]] &&
    ((carried >= 2 * steps * gradients || served >= 2 * steps && passed < steps))
}

run() {
  local launcher=("${torchrun[@]}")
  if command -v torchrun >/dev/null; then launcher=(torchrun "${torchrun[@]:3}"); fi
  train run 300 genever run -- "${launcher[@]}" "$example" &
  local job=$!
  rm -f "$logs"/top.{txt,json}
  while kill -0 $job 2>/dev/null; do
    genever top --once >>"$logs/top.txt" 2>&1
    genever top --once --json >>"$logs/top.json" 2>&1
    sleep 0.3
  done
  wait $job
}

# The bytes to some peer must have passed one step's gradients.
top_saw_traffic() {
  grep -oP '"bytes": ?\K\d+' "$logs/top.json" | awk -v least=$gradients '$1 >= least { seen = 1 } END { exit !seen }'
}

by_name() { NCCL_NET_PLUGIN=genever train by-name 10 "${torchrun[@]}" "$example"; }

# Without the environment's own Python, only LD_LIBRARY_PATH leads to the library.
exports() (
  eval "$(genever env --by-name)"
  PATH=${PATH#*:}
  train exports 10 python3 "${torchrun[@]:1}" "$example"
)

# This one finds no MPS, as most users would not.
enable() {
  echo "import genever, runpy; genever.enable(); runpy.run_path('$example', run_name='__main__')" >enabled.py
  CUDA_MPS_PIPE_DIRECTORY=$scratch/venv train enable 10 "${torchrun[@]}" enabled.py
}

check "genever doctor" doctor
check "genever run -- torchrun" run
check "genever top shows its traffic" top_saw_traffic
# Most of their time goes to importing PyTorch, so they run side by side.
jobs=()
for way in by_name exports enable; do
  (check "$way" "$way" && exit $failed) &
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job" || failed=1; done
exit $failed
