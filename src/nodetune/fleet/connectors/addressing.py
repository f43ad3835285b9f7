"""How a user names a node that is reached through Kubernetes, and its cluster."""

PREFIX = "@kubernetes/"
CONTEXT_VARIABLE = "NODETUNE_KUBERNETES_CONTEXT"
