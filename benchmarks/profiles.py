"""Time and memory of reading a profile at two sizes, and the time of each refusal."""

import tempfile
import time
import tracemalloc
from pathlib import Path

from nodetune import profiles
from nodetune.errors import InputError

MIB = 1 << 20


def with_sysctls(count: int) -> str:
    lines = (f"net.ipv4.conf.eth{number}.rp_filter = 2\n" for number in range(count))
    return "[kernel.sysctls]\n" + "".join(lines)


def cost(path: Path, count: int) -> tuple[float, float]:
    path.write_text(with_sysctls(count))
    repeats = max(1, 10_000 // count)
    started = time.process_time()
    for _ in range(repeats):
        profiles.load(path)
    seconds = (time.process_time() - started) / repeats
    tracemalloc.start()
    profiles.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = path.stat().st_size
    print(f"{count} sysctls, {size / 1e3:.0f} kB: {seconds * 1e3:.1f} ms, {peak / 1e6:.2f} MB")
    return seconds, peak


def refuse(path: Path, what: str, text: str) -> None:
    path.write_text(text)
    started = time.process_time()
    try:
        profiles.load(path)
    except InputError:
        print(f"{what}: refused in {time.process_time() - started:.2f} s")
    else:
        raise SystemExit(f"{what} was accepted")


def main(folder: Path) -> None:
    path = folder / "site.toml"
    profiles.load(Path("training"))  # builds the validators
    small, large, _ = (cost(path, count) for count in (100, 1000, 25_000))
    print(f"ratio: {large[0] / small[0]:.1f}x the time, {large[1] / small[1]:.1f}x the memory")
    refuse(path, "100 MiB", "#" * 100 * MIB)
    refuse(path, "a key of 500,000 parts", "a" + ".a" * 500_000 + " = 1")
    refuse(path, "1,000,000 brackets", "a = " + "[" * 1_000_000)
    refuse(path, "a deep key after 1 MB", with_sysctls(25_000) + "a" + ".a" * 16 + " = 1")
    refuse(path, "80,000 unknown keys", "".join(f"k{number} = 1\n" for number in range(80_000)))
    for count in (10, 1400, 25_000):
        for number in range(20):
            text = f'extends = "{number + 1}"\n{with_sysctls(count)}'
            (folder / f"{number}.toml").write_text(text)
        refuse(path, f"20 bases of {count} sysctls", 'extends = "0"')


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
