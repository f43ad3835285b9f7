"""Judges a boot with new kernel arguments, which `knobs.boot.trial_boot` has set up.

`evidence` looks at the node, through `api_server` and `container`. `judge` keeps the arguments or
falls back, and `watcher` runs it again later.
"""
