"""Finds what would keep a plan from working, before anything is changed.

`preflight` is the entry, and adds each knob's own problems. `capacity` covers room,
`provisioning` the node's provisioner, and `image_kernel` an image's kernel.
"""
