"""Reclaims idle GPUs, places pods by use and signals scale, beside the stock components.

`serve` runs three features, `reclaim`, `extender` and `scale`, behind one server (`http`). They
share the cluster's `objects`, which `informer` keeps in the `cache`, and each pod's `usage`, which
`telemetry` fetches from one of the `sources`. `check` needs no cluster: it reads files, and shares
only `objects` and `fit`. `manifests` prints what installs the process.

A pod that is starved of CPU is never evicted or scaled up, since it needs tuning instead.
"""
