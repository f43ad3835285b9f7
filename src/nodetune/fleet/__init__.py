"""Works on many hosts from the controller.

`hosts` loads an inventory into a `Fleet`, whose `Remote`s call functions on a node through `ssh/`
or `connectors/`. Each job takes a `Fleet` and returns a named result for a command to print:
`plans`, `status`, `why`, `gpus/`, `bench` and `baking`. `rollout/` is what changes running nodes.
"""
