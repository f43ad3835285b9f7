"""One module for each subsystem that nodetune sets. None of them changes anything.

A `Knob` turns a `Platform` and a `DesiredState` into changes. It tells `Claims` the files and
settings that it wants, which yields the changes and their undoing. `syntax` edits other people's
files, `units` adds reloads and restarts, and `migration` handles what earlier releases left.
`apply.scheduling` lists the knobs. Ledgers hold a knob's name, so that never changes.
"""
