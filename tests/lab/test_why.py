"""Real pods lose time to each cause in turn, and `why` is asked afterwards. The tests are steps."""

import json
import time

import pytest

from nodetune.model import paths
from nodetune.node.recorder.attribution.text import seconds
from tests.lab.node import FINGERPRINT, SPIN, manifest
from tests.lab.saved_states import STOCK, TUNED

CPU, SECONDS, QUIET_S = 3, 12, 90
# Run by the host's Python. It spins whenever it is told to, and notes what its own clocks say.
WORKER = f"""
import json, os, sys, time
name = os.environ["NAME"]
os.sched_setaffinity(0, [{CPU}])
os.mkfifo(f"/run/notes/{{name}}.go")
def work(until, reads):
    at, used, gaps = time.monotonic(), time.process_time(), 0
    with open(reads or "/dev/null", "rb", buffering=0) as file:
        last = at
        while last < until:
            if reads and not file.read(1 << 20):
                file.seek(0)
            now = time.monotonic()
            gaps, last = gaps + (now - last if now - last > 1e-4 else 0), now
    return dict(lost_s=last - at - time.process_time() + used, gaps_s=gaps)
while True:
    order = json.load(open(f"/run/notes/{{name}}.go"))
    start, until, (answers, answer) = time.time(), time.monotonic() + order["seconds"], os.pipe()
    for _ in range(order["workers"]):
        if not os.fork():
            os.write(answer, (json.dumps(work(until, order["reads"])) + "\\n").encode())
            os._exit(0)
    for _ in range(order["workers"]):
        os.wait()
    rows = [json.loads(line) for line in os.read(answers, 9999).splitlines()]
    total = {{key: sum(row[key] for row in rows) for key in rows[0]}}
    with open(f"/run/notes/{{name}}.go", "w") as file:
        json.dump(dict(total, start=start, end=time.time()), file)
"""
# The emulator's own gateway answers each ping, and the answers interrupt the guest.
PINGS = """
import contextlib, socket, time
ping = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
until = time.monotonic() + {}
while time.monotonic() < until:
    with contextlib.suppress(OSError):  # the queue is full
        ping.sendto(bytes([8, 0, 247, 255, 0, 0, 0, 0]), ("10.0.2.2", 0))
"""
NIC_IRQ = "awk -F: '/virtio.-input.0/ {print $1+0}' /proc/interrupts"
LIMITED = {"requests": {"cpu": "100m"}, "limits": {"cpu": "400m"}}
SMALL = {"requests": {"cpu": "100m"}, "limits": {"memory": "64Mi"}}
WORKS_AND_SLEEPS = f"""
import os, time
os.sched_setaffinity(0, [{CPU}])
while True:
    until = time.monotonic() + 0.02
    while time.monotonic() < until: pass
    time.sleep(0.03)
"""


def python_pod(name, program=WORKER, **options):
    pod = manifest(
        name, 'chroot /host python3 -c "$PROGRAM"', "critical", PROGRAM=program, **options
    )
    pod["spec"]["volumes"].append({"name": "host", "hostPath": {"path": "/"}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "host", "mountPath": "/host"})
    return pod


def start_workers(lab, *pods):
    lab.start_pods(*pods)
    lab.wait_for(" && ".join(f"test -p /run/notes/{pod['metadata']['name']}.go" for pod in pods))


def order(pod, duration_s=SECONDS, workers=1, reads=None):
    """Returns a script that has a pod spin, and prints what it noted."""
    text = json.dumps({"seconds": duration_s, "workers": workers, "reads": reads})
    pipe = f"/run/notes/{pod}.go"
    return f"echo '{text}' > {pipe}; sleep {duration_s}; timeout 60 cat {pipe}"


def on_the_host(unit, duration_s, *prefix):
    options = f"--quiet --collect --unit={unit} --slice=unconfined.slice"
    command = (
        f"timeout {duration_s} {' '.join(prefix)} taskset -c {CPU} /dev/shm/{unit} -c '{SPIN}'"
    )
    return f"cp /bin/dash /dev/shm/{unit}; systemd-run {options} {command}"


def why(lab, *options):
    return lab.nodetune("why", *options)


@pytest.fixture(scope="module")
def lab(boot):
    return boot(TUNED)


def test_an_untuned_node_is_watched_and_nothing_is_left_on_it(start):
    lab = start(STOCK)
    start_workers(lab, python_pod("trainer"), python_pod("rival"))
    files = f"{FINGERPRINT}\nls -A /var/lib /run /tmp /root; pgrep -fc 'python3 -[I]' || true"
    before = lab.run(files)
    for pod in ("trainer", "rival"):
        lab.run('systemd-run --quiet sh -c "$(cat)"', order(pod, 60))
    found = why(lab, "--watch=10", "--pod=default/trainer-lab-node")
    [episode] = found["episodes"]
    assert (episode["cause"], found["watched"]) == ("neighbour", True)
    assert episode["culprits"][0]["name"] == "default/rival-lab-node"
    assert "`tiers.enabled = true`" in episode["advice"]
    assert lab.nodetune("why", "--at=yesterday 03:00", expect=1)["covered"] == []
    assert lab.run(files) == before


def test_an_episode_on_a_full_disk_is_saved_once_there_is_room(start):
    lab = start(TUNED)
    start_workers(lab, python_pod("trainer"))
    lab.run("sleep 8")  # the recorder looks for new pods every 5 s
    earlier = json.loads(lab.run(f"{on_the_host('backup', 3)}; {order('trainer', 5)}"))
    lab.run("sleep 12; fallocate -l 9G /var/tmp/full || true")
    # ext4 hands back reserved blocks as it writes, and a save needs only a few.
    fill = "while :; do cat /dev/zero >> /var/tmp/full; sync; sleep 1; done 2> /dev/null"
    lab.run(f"systemd-run --quiet --unit=filler sh -c '{fill}'; sleep 5")
    note = json.loads(lab.run(f"{on_the_host('cleaner', 8)}; {order('trainer')}; sleep 12"))
    meanwhile = json.loads(lab.run("nodetune-node why --json"))["hosts"]["lab-node"]
    assert "not being saved" in str(meanwhile["notes"]), lab.run("df /; journalctl -n 30")
    assert episodes_during(meanwhile, "trainer", earlier)
    assert seconds(meanwhile["covered"][-1][1]) < note["end"]
    lab.run("systemctl stop filler; rm /var/tmp/full; sleep 12")
    assert "cleaner" in str(episodes_during(why(lab), "trainer", note))


@pytest.fixture(scope="module")
def noted(lab, tmp_path_factory):
    """Makes each loss. Returns what its victim noted, by the loss's name."""
    lab.load_gpu_driver(tmp_path_factory.mktemp("driver"), {})
    start_workers(
        lab,
        python_pod("trainer", NVIDIA_VISIBLE_DEVICES="GPU-0"),
        python_pod("rival"),
        python_pod("limited", resources=LIMITED),
        python_pod("small", resources=SMALL),
    )
    lab.write({"/run/pings.py": PINGS.format(SECONDS)})
    lab.run("truncate -s 1G /var/tmp/holes; systemctl stop irqbalance")
    nic_cpus = f"/proc/irq/$({NIC_IRQ})/smp_affinity_list"
    longer = order("trainer", SECONDS + 8)
    scripts = {
        "neighbour": f"({order('rival')}) > /dev/null & {order('trainer')}; wait",
        "host process": f"(sleep 2; {on_the_host('backup', SECONDS)}) & {longer}",
        "real-time": f"(sleep 2; {on_the_host('audio', SECONDS, 'chrt -f 10')}) & {longer}",
        "brief": f"(sleep 2; {on_the_host('logrotate', 2)}) & {order('trainer', 10)}",
        "interrupts": f"echo {CPU} > {nic_cpus}; python3 /run/pings.py & {order('trainer')}; "
        f"wait; echo 0 > {nic_cpus}",
        "limit": order("limited"),
        "threads": order("trainer", workers=4),
        "memory": order("small", reads="/var/tmp/holes"),
        "none": order("trainer"),
    }
    # Apart, so that each is an episode of its own.
    found = {name: json.loads(lab.run(f"sleep 12; {script}")) for name, script in scripts.items()}
    lab.run("systemctl start irqbalance; sleep 20")
    return found


@pytest.fixture(scope="module")
def answer(lab, noted, tmp_path_factory):
    page = tmp_path_factory.mktemp("page") / "why.html"
    print(lab.tool("nodetune", "why", lab.inventory, "--html", page).stdout, page)
    return why(lab)


def episodes_during(answer, pod, note):
    return [
        episode
        for episode in answer["episodes"]
        if episode["pod"] == f"default/{pod}-lab-node"
        and seconds(episode["start"]) < note["end"]
        and seconds(episode["end"]) > note["start"]
    ]


@pytest.mark.parametrize(
    ("loss", "pod", "cause", "culprit", "advice"),
    [
        ("neighbour", "trainer", "neighbour", "default/rival-lab-node", "resources.requests.cpu"),
        ("host process", "trainer", "host-process", "backup (backup.service)", "strict-cpu"),
        ("real-time", "trainer", "host-process", "audio (audio.service)", "is real-time"),
        ("brief", "trainer", "host-process", "logrotate (logrotate.service)", "strict-cpu"),
        ("interrupts", "trainer", "interrupts", "-input.0)", "strict-cpu"),
        ("limit", "limited", "own-limit", "default/limited-lab-node", "resources.limits.cpu"),
        ("threads", "trainer", "own-threads", "default/trainer-lab-node", "OMP_NUM_THREADS"),
        ("memory", "small", "memory", "default/small-lab-node", "resources.limits.memory"),
    ],
)
def test_the_cause_and_the_culprit_are_named(answer, noted, loss, pod, cause, culprit, advice):
    found = episodes_during(answer, pod, noted[loss])
    print(noted[loss], found)
    assert found[0]["cause"] == cause
    assert found[0]["culprits"][0]["name"].endswith(culprit)
    assert advice in found[0]["advice"]
    assert not found[0]["from_counters"]


# A thread's CPU time includes interrupts and reclaim, so its clocks cannot show those.
@pytest.mark.parametrize(
    "loss", ["neighbour", "host process", "real-time", "brief", "limit", "threads"]
)
def test_the_time_lost_is_within_a_tenth_of_the_victims_own_clock(answer, noted, loss):
    found = episodes_during(answer, "limited" if loss == "limit" else "trainer", noted[loss])
    lost_s = sum(episode["lost_s"] for episode in found)
    print(f"{loss}: {lost_s:.2f} s, and {noted[loss]['lost_s']:.2f} s by its own clock")
    assert lost_s == pytest.approx(noted[loss]["lost_s"], rel=0.1)


def test_a_pod_that_has_its_cpu_to_itself_has_no_episode(answer, noted):
    assert episodes_during(answer, "trainer", noted["none"]) == []


def test_an_episode_says_what_the_gpu_did(answer, noted):
    [episode, *_] = episodes_during(answer, "trainer", noted["host process"])
    assert episode["gpu_busy_percent"] == {"during": 25, "before": 25}


def test_the_nodes_own_command_gives_the_same_episodes_to_root_alone(lab, answer):
    [on_node] = json.loads(lab.run("nodetune-node why --json"))["hosts"].values()
    assert on_node["episodes"][0] == answer["episodes"][0]
    assert "denied" in lab.run(f"sudo -u lab cat {paths.HISTORY} 2>&1 || true")
    assert lab.run(f"grep -ac 'while :' {paths.HISTORY} || true") == "0\n"


def test_time_lost_by_cause_is_a_metric(lab, noted):
    metrics = lab.run("busybox wget -q -O- http://127.0.0.1:9477/metrics")
    [line] = (
        row for row in metrics.splitlines() if 'cause="own-limit"' in row and "limited" in row
    )
    assert float(line.split()[-1]) > 0.9 * noted["limit"]["lost_s"]


def test_gpu_diagnose_names_the_culprit_of_starvation(lab, noted):
    lab.run('systemd-run --quiet --unit=order sh -c "$(cat)"', order("trainer", 90))
    lab.run(f"{on_the_host('indexer', 90)}; sleep 25")
    done = lab.tool("nodetune", "gpu", "diagnose", lab.inventory, "--window=20", "--json")
    found = json.loads(done.stdout)["gpus"]["GPU-0"]
    assert found["verdict"] == "cpu-starved"
    assert found["culprits"][0]["name"] == "indexer (indexer.service)"
    assert "indexer" in found["evidence"]


def test_the_recorder_adds_no_tick_to_an_isolated_cpu(lab, noted):
    lab.run("systemctl stop indexer order || true")  # or that order would take the next answer
    lab.remove_pods()
    start_workers(lab, python_pod("trainer"))
    ticks = f"awk '/LOC:/ {{print ${CPU + 2}}}' /proc/interrupts"
    script = f"({order('trainer', 26)}) > /dev/null & sleep 3; {ticks}; sleep 20; {ticks}; wait"

    def ticks_per_s():
        before, after = map(int, lab.run(script).split())
        return (after - before) / 20

    recording = ticks_per_s()
    lab.run(f"systemctl stop {paths.RECORDER_UNIT}")
    assert "recorder_is_running" in lab.failed_checks("--quick")
    stopped = ticks_per_s()
    print(f"ticks/s: {recording} with the recorder, {stopped} without")
    assert recording < stopped + 1


def test_episodes_outlast_a_reboot_which_is_not_recorded(lab, answer):
    lab.remove_pods()
    lab.reboot()
    lab.wait_for(f"test -e {paths.RECORDER_STATUS} && sleep 5")
    found = why(lab)
    assert [episode for episode in answer["episodes"] if episode not in found["episodes"]] == []
    assert seconds(found["covered"][-1][0]) - seconds(found["covered"][-2][1]) > 10


def test_a_quiet_node_has_no_episode(lab, noted):
    lab.wait_for_kubelet()
    lab.start_pods(python_pod("server", WORKS_AND_SLEEPS))
    time.sleep(QUIET_S + 50)
    found = why(lab, f"--since={QUIET_S + 40}s", "--pod=default/server-lab-node")
    [(start, end)] = found["covered"]
    assert seconds(end) - seconds(start) >= QUIET_S
    assert found["episodes"] == []
