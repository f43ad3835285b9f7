"""Values that describe a node and what is wanted of it. Nothing here changes a node."""
