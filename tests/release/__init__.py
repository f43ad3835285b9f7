"""Holds the public surface and the stored files of release 91e23f0.

Additions pass and removals fail. These tests use only the command line, the operations and HTTP,
so no change to the internals should edit them: the few internal imports are in conftest.py.

The files in 91e23f0/ are never regenerated. stock-node.json and profile.toml were that release's
input, and its command line wrote the rest on a ChrootNode. tuned-node.json is what differed after
`apply` and a boot, with a stub for the zipapp. The two baselines were measured on a 2-CPU VM.
"""
