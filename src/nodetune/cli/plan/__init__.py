"""`nodetune plan` and `capture`. `report` draws a plan, and `gke` gives it in GKE's terms."""
