"""Runs the suite in verify/, and gathers what it judges.

`verifying` checks a fleet, `mounted_image` an image, and `gated` each host of a rollout. All use
`runner`, which starts one pytest. There `relay` forks for each host, and exchanges `messages` with
the runner. A check learns about its host from `context`, whose `calls` start the probes too
(`probe_calls`, `probe_cordon`). The answer has the types of `results`, and `summary` groups it.
"""
