"""`nodetune gpu`: its commands, the `report` of `diagnose` and `top`, and `selftest_report`."""
