"""Reaches nodes through the Kubernetes API, for pyinfra and for testinfra.

pyinfra loads every connector for every inventory, so the modules that it and pytest load import
the rest late.
"""

PREFIX = "@kubernetes/"
CONTEXT_VARIABLE = "NODETUNE_KUBERNETES_CONTEXT"
