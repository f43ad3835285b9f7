"""Finds the nodes that differ from others of the same hardware.

`traits` reduces a node to values, and `sharing` keeps secrets out of them. `sources` reads them
from captures and `live` from hosts. `shapes` groups the nodes, `differences` finds the odd values
in each group, and `findings` adds the errors and the failed checks, and ranks the nodes.
"""
