"""`nodetune why`: `timeline` gives a page, and `spool` the JSON. The words are the node's own."""
