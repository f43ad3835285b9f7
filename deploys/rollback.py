"""pyinfra INVENTORY deploys/rollback.py: undoes the tuning, and never reboots."""

from nodetune.deploy import rollback

rollback()
