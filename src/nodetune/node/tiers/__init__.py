"""Tiers: who gets a shared CPU first, and which CPUs a pod is kept on.

`policy` works out weights, placement and protection, and reads nothing. `agent` is the service that
applies them, with `tier_mode` and `locality` to tell it about the node. `agent_knob`, `nri_knob`
and `placement_knob` install it. `observation` reads the result for `status`, `verify` and the
metrics, as the types in `observed`, and says what to fix.
"""
