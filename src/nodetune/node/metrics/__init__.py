"""What the node's services share in order to serve metrics.

`serving` is the server, behind `credentials`, and `exposition` the text format. `state_file` and
`recorder_status` hold figures that one process writes and another serves.
"""
