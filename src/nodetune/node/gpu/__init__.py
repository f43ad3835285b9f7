"""A node's GPUs: what they do, what limits them, and whether they are healthy.

`nvml` makes the driver's calls, in the child that `nvml_process` keeps. `sampler` joins them with
their users' `cpu_use`. `service` serves that history, `client` asks for it, and `on_demand` samples
where no service runs. `sampler_knob` installs the service; `persistence_knob` sets the driver's
mode. `diagnosis` judges samples, and `health` the hardware. `selftest` makes the GPUs work.
`driver_root` finds the libraries under the GPU Operator.
"""
