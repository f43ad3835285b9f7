"""Takes the snapshot from which a `Platform` is made.

`collect` reads the files of a live node or an image. `live` adds what only a running node can say,
with `preflight_facts`.
"""
