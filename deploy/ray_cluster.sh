#!/usr/bin/env bash
# Runs one node of a Ray cluster for Cypris, until it is stopped (Ctrl-C or SIGTERM).
#
#   export RAY_AUTH_TOKEN=SECRET                             # The same everywhere, from: openssl rand -hex 32
#   deploy/ray_cluster.sh head HEAD_ADDRESS                  # On the first machine
#   deploy/ray_cluster.sh worker OWN_ADDRESS HEAD_ADDRESS    # On each other one
#   cypris run MODEL -tp 8 -pp 2 --distributed-executor-backend ray    # On any one of them
#
# KEEP THESE MACHINES ON A TRUSTED NETWORK. Ray listens on all their interfaces, and whoever it lets in can run any
# code. Its traffic, the token included, is not encrypted, and gloo and NCCL check nobody at all. The nodes must
# reach one another on all ports, and a firewall must keep everyone else out.
#
# Every node needs the same Python, Cypris with its `ray` extra, and a model folder at the same path.
# Further words go to `ray start`, such as --num-gpus 4. RAY_PORT (6379) is the head's port, and PYTHON (python3) the
# interpreter. The dashboard and the usage statistics are off.
set -euo pipefail

fail() {
    echo "$1" >&2
    exit 2
}

usage="usage: $0 head OWN_ADDRESS [OPTION...] | worker OWN_ADDRESS HEAD_ADDRESS [OPTION...]"
port=${RAY_PORT:-6379}
case "${1:-}" in
head)
    [[ ${2:--} != -* ]] || fail "$usage"
    options=(--head --port "$port" --include-dashboard false "${@:3}")
    ;;
worker)
    [[ ${2:--} != -* && ${3:--} != -* ]] || fail "$usage"
    head=$3
    [[ $head != *:* ]] || head="[$head]"
    options=(--address "$head:$port" "${@:4}")
    ;;
*) fail "$usage" ;;
esac

export RAY_AUTH_MODE=${RAY_AUTH_MODE:-token}
if [[ $RAY_AUTH_MODE == token && -z ${RAY_AUTH_TOKEN:-}${RAY_AUTH_TOKEN_PATH:-} && ! -f ~/.ray/auth_token ]]; then
    fail "Set RAY_AUTH_TOKEN to one secret, for every node and for cypris. For example from: openssl rand -hex 32"
fi

# Cypris keeps nothing in Ray's object store, which would take 30% of the memory. Workers' ports are left to the system.
exec "${PYTHON:-python3}" -P -m cypris_engine.cluster.ray_start "$2" --block --object-store-memory $((80 << 20)) \
    --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0 "${options[@]}"
