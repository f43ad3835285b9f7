"""Says what limits each GPU, and tests GPUs.

`sampling` collects hosts' samples and `diagnosis` judges them. `recordings` and `prometheus` do
both for saved samples. All return the `GpuFindings` of `findings`. The rules themselves are in
`node/gpu/diagnosis`. `selftest` runs the test, and `speeds` judges what it measured.
"""
