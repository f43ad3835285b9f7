"""Where nodetune keeps its own things on a node."""

PROGRAM = "/usr/local/bin/nodetune-node"
PLAN = "/etc/nodetune/plan.json"
LEDGER = "/var/lib/nodetune/ledger.json"
SWITCHED_OFF = "/var/lib/nodetune/off"
APPLY_UNIT = "nodetune-apply.service"
AGENT_UNIT = "nodetune-agent.service"
UNIT_FOLDER = "/etc/systemd/system"

LOCK = "/run/nodetune/lock"
# One file per unit whose running process has not read its present configuration.
STALE_UNITS = "/run/nodetune/stale"
# Present when the plan asked for the agent as this boot began.
AGENT_DUE_AT_BOOT = "/run/nodetune/agent-due-at-boot"
AGENT_FOLDER = "/run/nodetune-agent"
AGENT_STATUS = f"{AGENT_FOLDER}/status.json"
AGENT_ORIGINALS = f"{AGENT_FOLDER}/originals.json"
AGENT_ATTACHED = f"{AGENT_FOLDER}/attached"
FIRST_ATTACH = f"{AGENT_FOLDER}/first-attach.json"


def invocation_link(unit: str) -> str:
    """systemd keeps this link while the unit runs, and points it elsewhere at each start."""
    return f"/run/systemd/units/invocation:{unit}"


def enabling_link(unit: str) -> str:
    return f"{UNIT_FOLDER}/multi-user.target.wants/{unit}"
