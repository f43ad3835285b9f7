"""Measurements for `verify`. They need only the standard library, and travel in a command.

`audit` only reads: what runs where (`threads`, `placement`). `jitter` runs `loops` in `workers` on
free CPUs, and `counters` says what interrupted them. `static_pods` measures real pods, where `room`
allows. `gpu_access` asks whether containers can open their GPUs, and `shell` runs a site's command.
They judge nothing: the checks in verify/ do.
"""
