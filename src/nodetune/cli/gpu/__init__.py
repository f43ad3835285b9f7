"""`nodetune gpu`: `diagnose` and `top`, and their `report`."""
