"""`nodetune status`: the command, and its `report`."""
