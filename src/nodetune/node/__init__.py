"""Everything that runs on a node, under its own Python 3.9 or later."""
