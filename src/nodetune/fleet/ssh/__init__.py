"""Reaches hosts over SSH.

`connector` gives pyinfra's own connector deadlines and limits. `host_keys` refuses a key that is
not in `known_hosts`, and `passwords` keeps sudo's and su's off the node's command line.
"""
