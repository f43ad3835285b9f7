"""`nodetune verify`: `report` gives text and JUnit, and `html` a page."""
