"""Checks the path between a node's GPUs and its RDMA network.

`details` collects the files, and `live_details` adds a running node's processes. `rdma_ports` reads
the ports from those. `port_faults` judges the ports, and `gpu_faults` PCIe and the drivers.
"""
