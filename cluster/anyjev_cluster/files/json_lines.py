"""JSON Lines: an object on each line, one bad one apart from the next."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from anyjev_cluster.files.rows import Row, distinct_names
from anyjev_cluster.files.text import is_whole, undecoded


def objects(lines: Iterable[tuple[int, str]], encoding: str) -> Iterator[Row]:
    """Rows that have cells and no state yet."""
    repeated: list[str] = []

    def keeping_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) == len(pairs) or all(fields[name] == value for name, value in pairs):
            return fields
        names, values = zip(*pairs, strict=True)
        repeated.append(Counter(names).most_common(1)[0][0])
        return dict(zip(distinct_names(names), values, strict=True))

    decoder = json.JSONDecoder(object_pairs_hook=keeping_repeats)
    for number, line in lines:
        if not line.strip():
            continue
        repeated.clear()
        problem = None if is_whole(line) else undecoded(encoding)
        try:
            cells = decoder.decode(line.encode(errors="replace").decode() if problem else line)
        except (ValueError, RecursionError) as error:
            cause = (
                f"column {error.pos + 1}: {error.msg.removesuffix(' at')}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            cells, problem = {}, problem or f"is not JSON: {cause}"
        if not isinstance(cells, dict):
            cells, problem = {}, "is not a JSON object"
        elif repeated:
            problem = problem or f"has the key {repeated[0]!r} twice"
        yield Row(number, cells, problem=problem)
