"""Values that describe a node and what is wanted of it. Nothing here reads or changes a node.

A `Snapshot` holds a node's files, and a `Machine` its hardware. A `Profile` is what the operator
asks for, and a `Plan` adds the CPUs chosen for one machine. `changes` are what brings a node to its
plan, and the `Ledger` has what they replaced. A value knows its own stored format, and no other.
"""
