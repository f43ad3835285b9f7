"""Turns a profile's file, or an inventory's data, into a checked `Profile`.

`loading` is the entry. `files` finds and parses a file, `values` and `site` check single keys, and
`comparing` tells two profiles apart.
"""
