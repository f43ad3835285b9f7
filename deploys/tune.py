"""pyinfra INVENTORY deploys/tune.py: converges each node, and never reboots."""

from nodetune.deploy import tune

tune()
