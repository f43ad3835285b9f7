"""A node's pods, as its own files show them. No API server is asked.

`cgroups` finds every pod's cgroup, and `container` the runtime's containers. `listing` makes named
pods of those, with their GPUs from `gpu_allocations`. `work` adds Slurm jobs and other containers,
to say what a step would disturb; `live_work` asks the programs that it cannot do without.
`pod_usage` measures one pod.
"""
