"""Holds a fleet's answers to `why`, which together can run to gigabytes."""

import heapq
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from nodetune.cli.why.timeline import MOST_EPISODES
from nodetune.model import documents
from nodetune.model.errors import NodetuneError, failing_as
from nodetune.node.recorder.attribution.text import Answer


class WorstEpisodes:
    """Keeps as many of the fleet's episodes as the page shows."""

    def __init__(self) -> None:
        # The least is first. Ties go by the host's name, so the order of arrival does not matter.
        self._heap: list[tuple[float, str, int, Answer]] = []

    def take_from(self, host: str, found: Answer) -> dict[str, Any]:
        """Return the host's answer with only the number of its episodes."""
        for index, episode in enumerate(found["episodes"]):
            heapq.heappush(self._heap, (episode["lost_s"], host, -index, episode))
            if len(self._heap) > MOST_EPISODES:
                heapq.heappop(self._heap)
        return {**found, "episodes": [], "episodes_left_out": len(found["episodes"])}

    def give_back(self, hosts: Mapping[str, dict[str, Any]]) -> None:
        """Put the worst episodes into the answers that `take_from` returned."""
        for _, host, _, episode in sorted(self._heap, reverse=True):
            if not hosts[host]["error"]:  # as when it could not be disconnected
                hosts[host]["episodes"].append(episode)
                hosts[host]["episodes_left_out"] -= 1


class EpisodeSpool:
    """Keeps every host's episodes in an unbuffered file, until the hosts' order is known."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}  # offsets and lengths

    def add(self, host: str, found: Answer) -> None:
        lines = ",".join(f"\n      {json.dumps(episode)}" for episode in found["episodes"])
        # The temporary folder is often in memory.
        packed = zlib.compress(lines.encode(), 1)
        with failing_as("cannot keep its episodes in a temporary file", NodetuneError):
            self._places[host] = self._file.tell(), len(packed)
            while packed:
                packed = packed[self._file.write(packed) :]

    def document(self, hosts: Mapping[str, Answer]) -> Iterator[str]:
        """Yield the JSON in pieces, with an episode on each line. Indenting them is much slower."""
        yield f'{{\n  "version": {documents.VERSION},\n  "hosts": {{'
        for number, (host, found) in enumerate(hosts.items()):
            yield f'{"," if number else ""}\n    {json.dumps(host)}: {{"episodes": ['
            if not found["error"]:
                offset, length = self._places[host]
                self._file.seek(offset)
                yield zlib.decompress(self._file.read(length)).decode()
            rest = {key: value for key, value in found.items() if not key.startswith("episodes")}
            yield f"\n    ], {json.dumps(rest).removeprefix('{')}"
        yield "\n  }\n}\n"
