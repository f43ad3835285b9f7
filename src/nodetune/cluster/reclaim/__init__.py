"""Evicts idle GPU pods to make room for pods that cannot be scheduled.

In each cycle the `reclaimer` asks `idleness` which pods may go, and `victims` for the fewest that
make room. It confirms the choice with the API server, and writes it to the `record` before it
evicts, so that only one replica acts.
"""
