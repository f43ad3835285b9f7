"""`nodetune gpu test`: makes each free GPU work, with nothing but NVIDIA's driver.

`node_run` asks `holders` which GPUs are free, and takes each through the steps of `subject`, in a
`child` process of its own. There, `watch` reads NVML while `launches`, `copies` and `stress` run
the kernels of kernels.ptx through a `session` of `cuda`. The figures are in `results`. Speeds are
judged on the controller, which sees the other nodes' too. `free_gpu` lends a GPU to `bench`.
"""
