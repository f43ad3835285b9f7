"""A stand-in for the kernel's fair scheduler: the CPUs that pods get from their weights."""

from tests.stand_ins.kubelet import weight_for


def divide(cpus, weights, limits):
    """Divides CPUs among busy siblings by weight. What a limit holds back goes to the others."""
    got, left = {}, dict(weights)
    for key in sorted(weights, key=lambda key: limits[key] / weights[key]):
        got[key] = min(limits[key], cpus * left[key] / sum(left.values()))
        cpus -= got[key]
        del left[key]
    return got


def shares(cpus, pods, weights):
    """Returns what pods get that are busy on every CPU. Each is (tier, QoS class, millicpus)."""
    members = {
        qos: [key for key, pod in pods.items() if pod[1] == qos]
        for qos in ("Guaranteed", "Burstable", "BestEffort")
    }
    top = {key: weights[key] for key in members["Guaranteed"]}
    limits = {key: pods[key][2] / 1000 for key in top}
    classes = [qos for qos in ("Burstable", "BestEffort") if members[qos]]
    for qos in classes:
        top[qos], limits[qos] = weight_for(sum(pods[key][2] for key in members[qos])), cpus
    got = divide(cpus, top, limits)
    for qos in classes:
        own = {key: weights[key] for key in members[qos]}
        got |= divide(got.pop(qos), own, dict.fromkeys(own, cpus))
    return got


def beside_full_cpus(kernel, cpus, threads, weight, rival_weight):
    """Returns what a pod's threads get, beside a sibling that has a thread on every CPU."""
    threads = min(threads, cpus)
    if kernel == "6.12":  # calc_group_shares splits a weight over the CPUs where it has load
        weight, rival_weight = weight / threads, rival_weight / cpus
    return threads * weight / (weight + rival_weight)
