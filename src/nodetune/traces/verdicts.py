"""Diagnoses each GPU of a recording."""

from nodetune.node.gpu.diagnosis.diagnosing import CLOCK_LIMITED, Diagnosis, judge
from nodetune.node.gpu.diagnosis.summary import CLOCKS
from nodetune.traces.peers import slow_clocks
from nodetune.traces.recording import Recording
from nodetune.traces.summary import summarize


def diagnose(recording: Recording, window_s: float | None) -> dict[str, Diagnosis]:
    """Judge each GPU by its own samples, and its clock by its peers'.

    The recording keeps what the peers showed, so a trace that is written from it has that too.
    """
    slow = slow_clocks(recording, window_s)
    recording.peers_mhz = {gpu: clock.peers_mhz for gpu, clock in slow.items()}
    ends, found = recording.ends(), {}
    for name, gpu in recording.gpus.items():
        summary = summarize(recording.blocks(gpu, window_s))
        diagnosis = judge(summary, recording.clock, ends.get(gpu))
        if gpu in slow and (diagnosis.verdict == CLOCK_LIMITED or summary.episodes[CLOCKS]):
            diagnosis = diagnosis._replace(
                evidence=f"{diagnosis.evidence} While it was slowed, its clock was "
                f"{slow[gpu].own_mhz:.0f} MHz, where its peers' was {slow[gpu].peers_mhz:.0f} MHz."
            )
        found[name] = diagnosis
    return found
