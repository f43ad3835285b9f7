"""`nodetune apply` and `rollback`. Their `report` also serves `bake` and `status`."""
