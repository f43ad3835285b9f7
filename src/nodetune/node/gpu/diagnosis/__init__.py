"""What limits a GPU, from live samples or from a recording. Nothing here reads the node.

`summary` reduces the samples, `diagnosing` gives the verdict, `episodes` names the times that stood
out, and `advice` has the next step for each finding.
"""
