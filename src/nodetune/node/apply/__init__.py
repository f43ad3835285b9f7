"""Changes a node, or an image of one.

`reads` says what a snapshot must hold, and `preflight` whether the plan can work. `scheduling` asks
every knob for its changes, and `executor` makes them and keeps the ledger, under `lock`. `drift`
and `preview` schedule without executing. `step_run` takes the steps in turn, for the controller and
for `local`, which works on the node itself. `trial` judges a boot with new kernel arguments.
"""
