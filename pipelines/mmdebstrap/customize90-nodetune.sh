#!/bin/sh
# mmdebstrap --hook-dir=pipelines/mmdebstrap ..., after the hooks that install the kubelet.
# NODETUNE_PROFILE names a profile, and NODETUNE_MACHINE a capture of the hardware.
# NODETUNE_VERIFY=later is for a root with no boot loader yet: verify the finished image yourself.
set -eu
root=$1
set -- --root "$root" ${NODETUNE_PROFILE:+--profile "$NODETUNE_PROFILE"}
nodetune bake "$@" ${NODETUNE_MACHINE:+--machine "$NODETUNE_MACHINE"}
[ "${NODETUNE_VERIFY:-}" = later ] || nodetune verify "$@"
