"""The knob for kernel arguments.

`boot_args` is the knob, and `loaders` picks the node's `BootLoader`, which edits its own files.
`trial_boot` adds a way back to the running arguments.
"""
