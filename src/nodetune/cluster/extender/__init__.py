"""The scheduler extender, which places pods on shared GPUs by their use of memory.

`extender` answers the scheduler's calls, and keeps each GPU's and each workload's history.
`placement` has the scores, which depend on nothing else.
"""
