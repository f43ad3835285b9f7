import subprocess
import sys

ACQUIRE = "import sys; from nodetune.node.apply import lock; lock.acquire(sys.argv[1])"
# Each line that it reads is one command of a run, through a shell as over SSH.
CONNECTION = f"""
import shlex, subprocess, sys
for _ in sys.stdin:
    command = shlex.join([sys.executable, "-c", {ACQUIRE!r}, sys.argv[1]])
    done = subprocess.run(f"{{command}}; true", shell=True, capture_output=True, text=True)
    print((done.stderr.splitlines() or ["held"])[-1], flush=True)
"""


def test_a_node_is_held_by_one_run_for_as_long_as_it_lives(tmp_path):
    def connect():
        command = [sys.executable, "-c", CONNECTION, tmp_path]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def acquire(run):
        print(file=run.stdin, flush=True)
        return run.stdout.readline().strip()

    with connect() as first, connect() as second:
        assert acquire(first) == "held"
        assert f"if it is gone, end process {first.pid}" in acquire(second)
        assert acquire(first) == "held"
        first.kill()
        first.wait()
        assert acquire(second) == "held"
