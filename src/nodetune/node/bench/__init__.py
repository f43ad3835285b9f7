"""`nodetune bench`: what tiers do for a workload among busy neighbours.

`admission` refuses a node that has work. `layout` works out each arm's cgroups, and `arena` makes
them through `hierarchy` and fills them with `neighbours`. `tier_benchmark` runs the built-in
`workloads` there. `paired` runs the user's `program`, whose `figures` it compares by `intervals`.
"""
