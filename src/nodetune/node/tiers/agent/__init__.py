"""nodetune-agent.service, whose loop is in `service`.

It hears of pods from the runtime (`nri`, over `wire`). `enforcer` sets their weights, by what
`demand` and `resizes` observe, and `placer` their CPUs. `originals` remembers the kubelet's
settings, and `systemd` keeps a reload from undoing ours. `reporter` writes `status_file`, and
`metrics` serves the pods' figures.
"""
