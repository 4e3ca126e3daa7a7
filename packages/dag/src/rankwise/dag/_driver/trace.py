"""Spans in the trace format that Chrome and Perfetto read."""

from typing import Any

from rankwise.dag._protocol import Span


def chrome_trace(spans: dict[str, list[Span]]) -> dict[str, Any]:
    origin = min((span[1] for each in spans.values() for span in each), default=0)
    events: list[dict[str, Any]] = []
    for pid, (actor, own) in enumerate(spans.items()):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": actor}})
        events += [
            {
                "ph": "X",
                "pid": pid,
                "tid": 0,
                "name": name,
                "cat": name.split()[0],
                "ts": (start - origin) / 1e3,
                "dur": length / 1e3,
                "args": {"execution": execution},
            }
            for name, start, length, execution in own
        ]
    return {"traceEvents": events}
