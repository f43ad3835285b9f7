"""Stand-ins for what a node observes of its pods: whole answers, with nothing wrong in them."""


def pod_row(name, tier="normal", **columns):
    """One pod of `observe_window`."""
    return {
        "uid": f"uid-of-{name}",
        "namespace": "jobs",
        "name": name,
        "cgroup": f"kubepods/burstable/{name}",
        "qos": "Burstable",
        "gpu": tier == "critical",
        "tier": tier,
        "exclusive": False,
        "protection": "protected" if tier == "critical" else None,
        **dict.fromkeys(("reason", "fix", "warning", "far_from_gpus")),
        **dict.fromkeys(("placement", "wanted_placement", "placement_reason")),
        **dict.fromkeys(("used_cpus", "wanted_cpus", "cpu_s", "wait_s", "throttled_s"), 0.0),
        **dict.fromkeys(("runnable", "involuntary_switches", "throttled_periods"), 0),
        "cpu_wait_percent": 0.4,
        "throttled_percent": 0.0,
        **columns,
    }


def observed(**changed):
    """The answer of `observe_window`."""
    return {
        "agent": "attached",
        "tier_mode": "raise",
        "tier_mode_reason": "a stand-in",
        "warnings": [],
        "runnable": 1,
        "pods": [],
        "knows_shared_pool": True,
        "pods_changed": False,
        "unidentified_pods": [],
        "tier_settings": {},
        "unseen_pods": [],
        **changed,
    }
