"""Makes what Prometheus and Grafana need to watch tuned nodes.

`generation` renders the files, with the panels of `dashboard`. `secrets` makes the token and the
certificate that those files and the nodes share.
"""
