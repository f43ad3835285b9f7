"""Diagnoses the GPUs of live hosts."""

from dataclasses import replace
from typing import TYPE_CHECKING

from nodetune.fleet import why
from nodetune.fleet.gpus.findings import GpuFinding, GpuFindings, GpuUsers, TraceWriter
from nodetune.fleet.gpus.sampling import FleetSampler, FleetSamples, SampleRequest
from nodetune.model.gpu import Gpu
from nodetune.node.gpu.diagnosis import advice, diagnosing
from nodetune.node.gpu.diagnosis.diagnosing import Diagnosis
from nodetune.node.recorder.attribution import text
from nodetune.node.recorder.attribution.answer_json import WhyAnswer
from nodetune.node.recorder.attribution.question import Question

if TYPE_CHECKING:
    from nodetune.fleet.hosts import Fleet

WINDOW_S, VISIT_S = 600, 20
_CULPRITS_WATCH_S = 5


def diagnose(fleet: "Fleet", window_s: int | None, write_trace: TraceWriter | None) -> GpuFindings:
    """Collect the samples and judge them. A host with a starved GPU is also asked who starved it.

    `write_trace` is not called where there is no GPU.
    """
    request = SampleRequest(window_s or WINDOW_S, window_s or VISIT_S, without_pods=True)
    samples = FleetSampler(fleet, request).sample()

    judged = [(host, gpu, judge(gpu)) for host, gpus in samples.gpus.items() for gpu in gpus]
    starved = {host for host, gpu, found in judged if _has_a_starved_pod(gpu, found)}
    question = Question(pod=None, seconds=request.history_s, end_s=None, watch_s=None)
    losses = why.ask(fleet.only(starved), question, _CULPRITS_WATCH_S)

    findings = GpuFindings({}, samples.notes, samples.errors)
    for host, gpu, diagnosis in judged:
        pods = sorted({f"{pod.namespace}/{pod.name}" for pod in gpu.pods})
        users = GpuUsers(host, [], pods, gpu.may_be_held, gpu.processes)
        if _has_a_starved_pod(gpu, diagnosis):
            findings.gpus[gpu.uuid] = _with_culprits(diagnosis, users, losses[host])
        else:
            findings.gpus[gpu.uuid] = GpuFinding(diagnosis, users)
    if write_trace and findings.gpus:
        _record(samples, write_trace)
    return findings


def judge(gpu: Gpu) -> Diagnosis:
    found = diagnosing.diagnose(gpu.samples_of_its_pods)
    return found._replace(advice=advice.for_processes(found.advice)) if gpu.processes else found


def _has_a_starved_pod(gpu: Gpu, found: Diagnosis) -> bool:
    return bool(gpu.pods) and found.verdict == diagnosing.CPU_STARVED


def _with_culprits(diagnosis: Diagnosis, users: GpuUsers, losses: WhyAnswer) -> GpuFinding:
    """Add the worst episode of the GPU's pods, whose advice is the more exact."""
    of_its_pods = (episode for episode in losses["episodes"] if episode["pod"] in users.pods)
    worst = next(of_its_pods, None)
    if not (worst and worst["culprits"]):
        return GpuFinding(diagnosis, users)
    evidence = f"{diagnosis.evidence} The time went to: {text.culprits(worst)}."
    if worst["from_counters"]:
        evidence += f" {text.WEAKER}"
    return GpuFinding(
        diagnosis._replace(evidence=evidence, advice=worst["advice"]),
        replace(users, culprits=worst["culprits"]),
    )


def _record(samples: FleetSamples, write_trace: TraceWriter) -> None:
    by_gpu = {gpu.uuid: gpu.samples_of_its_pods for gpus in samples.gpus.values() for gpu in gpus}
    start_s = min((own[0].time_s for own in by_gpu.values() if own), default=0)
    write_trace(by_gpu, start_s)
