"""`nodetune bench`: what tiers do for a workload among busy neighbours.

`layout` works out each arm's cgroups, and `contention` makes them through `hierarchy` and fills
them with `neighbours`. `arena` does that where `admission` finds no work. `tier_benchmark` runs the
built-in `workloads` there, and `gpu_feed` the one for a real GPU. `paired` runs the user's
`program`, whose `figures` it compares by `intervals`. `launch_probe` measures for `verify`.
"""
