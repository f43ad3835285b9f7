"""Reads the container runtime: its unit, its release, and whether NRI would accept the agent.

`runtimes` detects a `Runtime`, which `containerd` and `crio` implement.
"""
