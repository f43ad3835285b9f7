"""Reads the kubelet: how it is installed, and which settings it starts with.

`flavours` detects a `Flavour`, which says where the files and flags are. `config` merges those into
a `Kubelet`. `health` and `configz` ask the running one.
"""
