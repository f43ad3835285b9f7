"""Reaches nodes through the Kubernetes API, for pyinfra and for testinfra.

`kubernetes` (pyinfra's connector) and `testinfra_backend` run commands in a `session`, which
outlasts cut streams. Its route is a privileged pod (`node_pod`, `created_pod`), or for the tuner
its `own_node`. `addressing`, `host_list` and `entries` say which nodes an inventory names.

pyinfra loads every connector for every inventory, so the modules that it and pytest load import
the rest late.
"""
