#!/usr/bin/env bash
# Hybrid 2x2 under torchrun, on two hosts that are network namespaces. It needs root and iproute2, so CI leaves it out.
#   tests/ranks/two_hosts.sh .venv/bin/python
set -euo pipefail
python=${1:-python}
here=$(dirname "$0")
export PYTHONPATH="$here/..:$here/../helpers${PYTHONPATH:+:$PYTHONPATH}"
hosts=("anyshard-$$-0" "anyshard-$$-1")
trap 'for host in "${hosts[@]}"; do ip netns delete "$host"; done' EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}"
launchers=()
for index in 0 1; do
    ip -n "${hosts[index]}" address add "10.77.0.$((index + 1))/24" dev wire
    ip -n "${hosts[index]}" link set wire up
    ip -n "${hosts[index]}" link set lo up
done
for index in 0 1; do
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 ip netns exec "${hosts[index]}" timeout 400 "$python" \
        -m torch.distributed.run --nnodes=2 --nproc_per_node=2 --node_rank="$index" --master_addr=10.77.0.1 \
        "$here/two_hosts.py" &
    launchers+=($!)
done
for launcher in "${launchers[@]}"; do wait "$launcher"; done
