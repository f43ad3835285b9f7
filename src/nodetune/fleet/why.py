"""Asks hosts when their pods lost CPU time. A fleet's answers can run to gigabytes."""

import heapq
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from nodetune.model.errors import NodetuneError
from nodetune.node.recorder.attribution import text
from nodetune.node.recorder.attribution.answer_json import EpisodeJson, WhyAnswer
from nodetune.node.recorder.attribution.question import DEFAULT_WATCH_S, Question
from nodetune.node.recorder.recall import recall
from nodetune.node.recorder.watch import watch

if TYPE_CHECKING:
    from nodetune.fleet.hosts import Fleet
    from nodetune.fleet.remote import Remote

MOST_EPISODES = 500  # of the whole fleet


def worst_losses(
    fleet: "Fleet", question: Question, on_answer: Callable[[str, WhyAnswer], None] | None = None
) -> dict[str, WhyAnswer]:
    """Return the hosts' answers with only the fleet's worst episodes, and the worst host first.

    `on_answer` gets each host's whole answer as it arrives.
    """
    worst = WorstEpisodes()

    def keep(host: str, answer: WhyAnswer) -> WhyAnswer:
        if on_answer:
            on_answer(host, answer)
        return worst.take_from(host, answer)

    answers = ask(fleet, question, keep=keep)
    worst.give_back(answers)
    return dict(sorted(answers.items(), key=lambda item: -item[1]["lost_s"]))


def ask(
    fleet: "Fleet",
    question: Question,
    watch_s: int = DEFAULT_WATCH_S,
    keep: Callable[[str, WhyAnswer], WhyAnswer] = lambda host, answer: answer,
) -> dict[str, WhyAnswer]:
    """Return each host's answer. One with no recorder is watched for `watch_s`.

    `keep` gets each answer as it arrives, and returns the part of it that is to stay in memory.
    """

    def ask_host(remote: "Remote") -> WhyAnswer:
        if not question.watch_s:
            recalled = remote.call(recall, question.pod, question.seconds, question.end_s)
            if recalled:
                return keep(remote.name, recalled)
        seconds = question.watch_s or watch_s
        fleet.progress(f"{remote.name}: watching for {seconds} s")
        watched = remote.call(watch, question.pod, seconds)
        if not question.watch_s:
            watched["notes"].append(text.NO_RECORDER)
        return keep(remote.name, watched)

    answers = {}
    for name, found in fleet.each(ask_host).items():
        if isinstance(found, NodetuneError):
            found = _failed(found)
        answers[name] = found
    return answers


def _failed(error: NodetuneError) -> WhyAnswer:
    return {
        "episodes": [],
        "lost_s": 0,
        "window": None,
        "covered": [],
        "notes": [],
        "error": str(error),
        "watched": False,
    }


class WorstEpisodes:
    """Keeps the worst `MOST_EPISODES` of the episodes that it is given."""

    def __init__(self) -> None:
        # The least is first. Ties go by the host's name, so the order of arrival does not matter.
        self._heap: list[tuple[float, str, int, EpisodeJson]] = []

    def take_from(self, host: str, found: WhyAnswer) -> WhyAnswer:
        """Return the host's answer with only the number of its episodes."""
        for index, episode in enumerate(found["episodes"]):
            heapq.heappush(self._heap, (episode["lost_s"], host, -index, episode))
            if len(self._heap) > MOST_EPISODES:
                heapq.heappop(self._heap)
        return {**found, "episodes": [], "episodes_left_out": len(found["episodes"])}

    def give_back(self, hosts: Mapping[str, WhyAnswer]) -> None:
        """Put the worst episodes into the answers that `take_from` returned."""
        for _, host, _, episode in sorted(self._heap, reverse=True):
            if not hosts[host]["error"]:  # as when it could not be disconnected
                hosts[host]["episodes"].append(episode)
                hosts[host]["episodes_left_out"] -= 1
