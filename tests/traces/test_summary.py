import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nodetune.model.gpu import Sample
from nodetune.node.gpu.diagnosis.diagnosing import diagnose, judge
from nodetune.node.gpu.diagnosis.summary import Figures
from nodetune.traces.recording import BLOCK_ROWS, GpuId, Recording
from nodetune.traces.summary import summarize

FIGURES = st.tuples(*[st.sampled_from([None, 0, 30, 100])] * 6)
PHASES = st.lists(st.tuples(st.sampled_from([0, 0, 20]), st.integers(1, 12), FIGURES), max_size=6)


@settings(derandomize=True, deadline=None)
@given(PHASES, st.integers(1, 9))
def test_arrays_in_blocks_get_the_diagnosis_that_samples_get(phases, block_rows):
    samples = [Sample(at, 50) for at in range(30)]
    for hole_s, seconds, figures in phases:
        start = samples[-1].time_s + 1 + hole_s
        samples += [Sample(start + at, *figures) for at in range(seconds)]
    table = np.array(
        [[getattr(s, c) for c in ("time_s", *Figures._fields)] for s in samples], float
    )
    blocks = np.split(table, range(10, len(table), block_rows))
    assert judge(summarize((b[:, 0], Figures(*b.T[1:])) for b in blocks)) == diagnose(samples)


def test_rows_in_any_order_come_back_in_order_and_in_bounded_blocks():
    times = np.random.default_rng(1).permutation(3 * BLOCK_ROWS)
    recording, gpu = Recording("test", "a test"), GpuId("", "0")
    for part in np.split(times, 6):
        recording.add(gpu, part, {"gpu_busy": part % 100})
    blocks = list(recording.blocks(gpu))
    assert max(len(at) for at, _ in blocks) < 1.1 * BLOCK_ROWS
    assert np.array_equal(np.concatenate([at for at, _ in blocks]), np.sort(times))
    assert all(np.array_equal(at % 100, figures.gpu_busy) for at, figures in blocks)
