"""Says from files alone whether a pod could ever be scheduled.

`workloads` reads the pods, and `node_groups` reads each `group` of nodes: the cluster autoscaler's
with `autoscaler_groups` and `cloud_settings`, and Karpenter's with `node_pools` and `node_classes`.
`node_settings` and `instances` say what a new node would have. `schedulability` gives the verdict.
"""
