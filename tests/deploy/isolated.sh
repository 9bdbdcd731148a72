#!/bin/sh
# Runs a command where loopback is the only network, and where every process that it starts ends with it.
set -eu
[ "$(id -u)" = 0 ] || as_root=--map-root-user
export HF_HUB_OFFLINE=1 RAY_USAGE_STATS_ENABLED=0
exec unshare ${as_root:-} --net --pid --fork --kill-child --mount-proc \
    sh -c 'ip link set lo up && "$@"; exit' sh "$@"
