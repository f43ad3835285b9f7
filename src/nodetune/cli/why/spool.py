"""The JSON of `why`, which for a fleet can run to gigabytes."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import IO

from nodetune.model import documents
from nodetune.model.errors import NodetuneError, failing_as
from nodetune.node.recorder.attribution.answer_json import WhyAnswer


class EpisodeSpool:
    """Keeps every host's episodes in an unbuffered file, until the hosts' order is known."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}  # offsets and lengths

    def add(self, host: str, found: WhyAnswer) -> None:
        lines = ",".join(f"\n      {json.dumps(episode)}" for episode in found["episodes"])
        # The temporary folder is often in memory.
        packed = zlib.compress(lines.encode(), 1)
        with failing_as("cannot keep its episodes in a temporary file", NodetuneError):
            self._places[host] = self._file.tell(), len(packed)
            while packed:
                packed = packed[self._file.write(packed) :]

    def document(self, hosts: Mapping[str, WhyAnswer]) -> Iterator[str]:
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
