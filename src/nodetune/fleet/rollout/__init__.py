"""Changes running nodes, a few at a time.

`batches` chooses which hosts go next, within the operator's `options`. `host` brings one to its
plan. Where that disturbs work, `drain` first empties its Node through `cluster`, as far as its
`occupants` allow. `tuner` does the same from a pod, for the Node that it runs on.
"""
