"""`nodetune cluster`: its subcommands, and the `report` of `check` and `replay`."""
