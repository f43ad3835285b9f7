"""Reads recordings of GPUs, ours and other tools', in flat memory.

`formats` tells a file's format and picks its reader: `rows`, `dmon`, `headerless`, `grafana` or
`prometheus`. Those of tables stand on `table`, which splits text into batches of rows, and on
`cells`, `times` and `fields`, which say what a cell and a title mean. Each reader fills a
`recording`, which `verdicts` judges and `demand` turns into the load of a replay.
"""
