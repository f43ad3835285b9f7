"""The flight recorder behind `why`, which notes when pods lose time, and to whom.

`knob` installs `service`, which runs a `recorder`. That reads each `pod_group` at its `pace`:
`pod_counters` and `exposure` find a loss, and `culprits` finds who took it, from `switch_log` or
else from `usage`. Losses wait in `backlog` until `history` has saved them.

`recall` answers from the history and `watch` from a short recording, both through `answer`.
`attribution` has the causes, the advice and the wording, and reads nothing from the node.
"""
