"""The rules of tiers, as pure functions.

`weights` gives each pod its setting, and `feedback` corrects a normal pod's by what it used.
`placement` keeps pods near their GPUs. `protection` rates the result for a critical pod.
"""
