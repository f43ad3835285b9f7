"""The labels and the taint by which the tuner's DaemonSet is told what to do with a Node."""

PROFILE_LABEL = "nodetune.io/profile"
# The tuner's own, which keeps its pod on the Node until a rollback is complete.
MANAGED_LABEL = "nodetune.io/managed"
STARTUP_TAINT = "nodetune.io/starting"
