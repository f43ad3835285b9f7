"""`nodetune bench`: `report` formats the built-in workloads, and `workload` the user's own."""
