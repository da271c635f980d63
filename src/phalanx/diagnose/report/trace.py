"""Writes the timelines in the Trace Event Format, which Perfetto and chrome://tracing open. A rank is a process."""

import json
from collections.abc import Iterator
from functools import cache

import numpy as np

from phalanx.diagnose.doctor.formatting import printable
from phalanx.diagnose.report.run import RunData
from phalanx.diagnose.report.tracks import MICRO, Span, Track

MOST_SPANS = 200_000  # over all ranks, each of which keeps its newest; a culprit keeps all
_WHOLE_CULPRITS = 16
_STEPS, _WORK = 0, 1  # a rank's threads


def trace_lines(run: RunData) -> Iterator[str]:
    whole, share = run.culprits[:_WHOLE_CULPRITS], max(MOST_SPANS // len(run.tracks), 20)
    spans = {rank: _newest(track, MOST_SPANS if rank in whole else share) for rank, track in run.tracks.items()}
    origin = min(span.start for threads in spans.values() for thread in threads for span in thread[:1])
    quoted = cache(lambda text: json.dumps(printable(text)))
    yield '{"displayTimeUnit":"ms","traceEvents":['
    for index, (rank, track) in enumerate(run.tracks.items()):
        process = rank + 1  # Perfetto keeps 0 for the kernel
        places = [f'"pid":{process},"tid":{2 * process + thread + 2**20}' for thread in (_STEPS, _WORK)]
        name = quoted(f"rank {rank} on {track.host}")
        events = [
            f'{{"ph":"M","name":"process_name","pid":{process},"args":{{"name":{name}}}}}',
            f'{{"ph":"M","name":"process_sort_index","pid":{process},"args":{{"sort_index":{rank}}}}}',
        ]
        for place, thread, its in zip(places, ("steps", "work"), spans[rank], strict=True):
            events.append(f'{{"ph":"M","name":"thread_name",{place},"args":{{"name":"{thread}"}}}}')
            events += (
                f'{{"ph":"X",{place},"ts":{start - origin},"dur":{end - start},"cat":"{kind}","name":{quoted(text)}}}'
                for start, end, kind, text, _ in its
            )
        if failure := track.failure:
            when = max(failure.start - origin, 0)
            events.append(f'{{"ph":"i","s":"t",{places[_WORK]},"ts":{when},"name":{quoted(failure.name)}}}')
        yield (",\n" if index else "\n") + ",\n".join(events)
    yield "\n]}\n"


def _newest(track: Track, most: int) -> tuple[list[Span], list[Span]]:
    """Returns a rank's newest steps, and its work with the waits. Both are sorted by start, outermost first."""
    work = sorted(track.work + track.waits, key=lambda span: (span.start, -span.end))[-most:]
    steps, since = [], work[0].start
    for number, time, seconds in np.stack([track.steps[name] for name in ("number", "time", "seconds")], 1).tolist():
        if time * MICRO > since and seconds >= 0:  # its end is rounded, so it may seem to overlap the next
            start, since = max(since, round((time - seconds) * MICRO)), round(time * MICRO)
            steps.append(Span(start, since, "step", f"step {number:.0f}", 0))
    return steps, work
