"""Faults of a GPU's hardware or driver.

On the node, `examination` gathers `nvml_health` and `kernel_log` into the types in `readings`.
`faults` judges those, with one function a check, and `xids` says which events are the GPU's own.
"""
