"""A callback plugin that expands variables as a task on each host would, but runs no task.

Ansible loads this into its own Python, so it imports nothing of nodetune's.
"""

from __future__ import annotations

import json
import os
from typing import Any

from ansible.plugins.callback import CallbackBase
from ansible.template import Templar


class CallbackModule(CallbackBase):  # type: ignore[misc]
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "stdout"
    CALLBACK_NAME = "nodetune_expand"

    def v2_playbook_on_play_start(self, play: Any) -> None:
        with open(os.environ["NODETUNE_ANSIBLE_REQUEST"], encoding="utf-8") as file:
            request = json.load(file)
        manager = play.get_variable_manager()
        answers = {}
        for host in manager._inventory.get_hosts("all"):
            if names := request["names"].get(host.name):
                variables = {"ansible_host": host.name, **request["defaults"]}
                variables.update(manager.get_vars(host=host))
                templar = Templar(loader=play.get_loader(), variables=variables)
                answers[host.name] = {name: _expand(templar, variables[name]) for name in names}
        print(json.dumps(answers), flush=True)


def _expand(templar: Any, value: Any) -> dict[str, Any]:
    try:
        return {"value": json.loads(json.dumps(templar.template(value)))}
    except Exception as error:  # a filter can raise anything
        return {"error": str(error)}
