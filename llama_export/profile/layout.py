"""A profile as tables and charts."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from llama_export.profile.conclusion import conclusion
from llama_export.profile.results import Latency, OpTime, Point, Profile, Report
from llama_export.report import provenance
from llama_export.report.blocks import Block, Chart, Table, number

_CHARTED_OPS = 10
_PERCENTILES = (0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100)


def title(report: Report) -> str:
    models = dict.fromkeys(provenance.model_name(p.model, p.revision, p.adapter) for p in report.profiles)
    return provenance.title(f"Profile of {', '.join(models)}", report.date, report.version)


def blocks(report: Report) -> Iterator[Block]:
    named = _named(report.profiles)
    yield conclusion(report, named)
    if report.changes:
        rows = [
            (c.artifact, c.figure, f"{c.baseline:,.2f}", f"{c.now:,.2f}", f"{c.worse_by:+.1%}", c.passed)
            for c in report.changes
        ]
        yield Table("Against the baseline", ["Artifact", "Figure", "Baseline", "Now", "Worse by", "Result"], rows, 2)
    writes = all(profile.points[0].new_tokens for profile in report.profiles)
    yield _latencies(named, report.runs) if writes else _reading_speeds(named, report.runs)
    yield _artifacts(named)
    yield from _latency_charts(named, writes)
    if all(profile.ops for profile in report.profiles):
        yield from _ops(named, writes)


def _named(profiles: list[Profile]) -> dict[str, Profile]:
    names = [Path(profile.artifact).resolve().name for profile in profiles]
    if len(set(names)) < len(names):
        names = [f"{index}: {profile.artifact}" for index, profile in enumerate(profiles, 1)]
    return dict(zip(names, profiles, strict=True))


def _artifacts(named: dict[str, Profile]) -> Table:
    rows = [
        [
            name,
            profile.precision,
            profile.runtime,
            f"{profile.load_seconds:.2f}",
            f"{profile.peak_host_bytes / 1e6:,.0f}",
            number(profile.peak_device_bytes and profile.peak_device_bytes / 1e6, ",.0f"),
        ]
        for name, profile in named.items()
    ]
    header = ["Artifact", "Precision", "Run by", "Load time, s", "Peak RAM, MB", "Peak GPU memory, MB"]
    if all(profile.peak_device_bytes is None for profile in named.values()):
        header, rows = header[:-1], [row[:-1] for row in rows]
    devices = dict.fromkeys(
        f"{p.device} (CPU threads: {p.threads}), whose memory delivers {p.bandwidth_bytes_per_second / 1e9:,.0f} GB/s"
        for p in named.values()
    )
    return Table("Loading and memory", header, rows, text_columns=3, note=f"On {' and '.join(devices)}.")


def _latencies(named: dict[str, Profile], runs: int) -> Table:
    entries = sorted(
        ((name, point) for name, profile in named.items() for point in profile.points),
        key=lambda entry: (entry[1].batch, entry[1].prompt_tokens),
    )
    header = ["Artifact", "Prompt tokens", "Requests at once", "First token, ms", "Each next, ms", "Slowest 1%, ms"]
    header += ["Reading, tokens/s", "Writing, tokens/s", "Overall, tokens/s", "Bandwidth used"]
    rows = [
        [
            name,
            f"{point.prompt_tokens:,}",
            str(point.batch),
            f"{point.first_token_ms.p50:,.1f}",
            *(f"{ms:.2f}" for ms in (_between(point).p50, _between(point).p99)),
            f"{point.prefill_tokens_per_second:,.0f}",
            number(point.decode_tokens_per_second, ",.1f"),
            f"{point.tokens_per_second:,.1f}",
            number(point.bandwidth_share, ".0%"),
        ]
        for name, point in entries
    ]
    first = int(len(named) == 1)  # one artifact needs no column for its name
    note = (
        f"Each request reads its prompt (prefill), then writes {entries[0][1].new_tokens} tokens (decode). Rates count "
        "all requests together, and overall is new tokens over the whole time. Writing reads the whole model for each "
        "token, so it cannot go much faster where it uses all of the memory's bandwidth. "
        f"Times are medians of {runs} run(s) after a warm-up, with no guessing ahead and no reuse of earlier prompts."
    )
    return Table("Speed", header[first:], [row[first:] for row in rows], text_columns=1 - first, note=note)


def _reading_speeds(named: dict[str, Profile], runs: int) -> Table:
    rows = [
        [
            name,
            f"{point.prompt_tokens:,}",
            str(point.batch),
            f"{point.first_token_ms.p50:,.1f}",
            f"{point.tokens_per_second:,.0f}",
            f"{point.tokens_per_second / point.prompt_tokens:,.1f}",
        ]
        for name, profile in named.items()
        for point in profile.points
    ]
    header = ["Artifact", "Prompt tokens", "Prompts at once", "Time for all, ms", "Tokens/s", "Prompts/s"]
    return Table("Speed", header, rows, note=f"Times are medians of {runs} run(s) after a warm-up.")


def _between(point: Point) -> Latency:
    assert point.inter_token_ms
    return point.inter_token_ms


def _latency_charts(named: dict[str, Profile], writes: bool) -> Iterator[Chart]:
    groups: dict[str, list[Point]] = {}
    for name, profile in named.items():
        for point in profile.points:
            groups.setdefault(f"{name}, {point.batch} at once", []).append(point)

    def by_prompt(figure: Callable[[Point], float]) -> dict[str, dict[int, float]]:
        return {name: {point.prompt_tokens: figure(point) for point in points} for name, points in groups.items()}

    first = by_prompt(lambda point: point.first_token_ms.p50)
    yield Chart("Time to first token" if writes else "Time to the results", "lines", "prompt tokens", "ms", first)
    if not writes:
        return
    between = by_prompt(lambda point: _between(point).p50)
    yield Chart("Time for each next token", "lines", "prompt tokens", "ms, median", between)
    spread = {
        name: dict(zip(_PERCENTILES, np.percentile(_between(points[0]).samples, _PERCENTILES), strict=True))
        for name, points in groups.items()
    }
    yield Chart(
        "How steadily tokens come, after the shortest prompt", "lines", "% of tokens that took no longer", "ms", spread
    )


def _ops(named: dict[str, Profile], writes: bool) -> Iterator[Block]:
    phases = {"decode": "writing", "prefill": "reading"} if writes else {"prefill": "reading"}

    def totals(phase: str, key: Callable[[OpTime], str]) -> dict[str, Counter]:
        sums: dict[str, Counter] = {name: Counter() for name in named}
        for name, profile in named.items():
            for op in profile.ops:
                sums[name][key(op)] += getattr(op, f"{phase}_ms")
        return sums

    def table(what: str, key: Callable[[OpTime], str], page_only: bool) -> Table:
        columns = {
            f"{name}: {doing}, ms" if len(named) > 1 else f"{doing.capitalize()}, ms": times
            for phase, doing in phases.items()
            for name, times in totals(phase, key).items()
        }
        names = list(dict.fromkeys(name for times in columns.values() for name in times))
        if not page_only:
            names.sort(key=lambda name: -next(iter(columns.values()))[name])
        rows = [[name, *(f"{t[name]:,.2f} ({t[name] / t.total():.0%})" for t in columns.values())] for name in names]
        tokens = next(iter(named.values())).ops_prompt_tokens
        note = f"Writing one token, and reading a prompt of {tokens}." if writes else f"Reading {tokens} tokens."
        note += " Timing each operation slows it, so go by the shares."
        return Table(f"Time by {what}", [what.capitalize(), *columns], rows, page_only=page_only, note=note)

    by_op = totals(next(iter(phases)), lambda op: op.op)
    largest = {name: dict(times.most_common(_CHARTED_OPS)) for name, times in by_op.items()}
    yield Chart(f"Where the time for one {'token' if writes else 'prompt'} goes", "bars", "", "ms", largest)
    yield table("operation", lambda op: op.op, page_only=False)
    yield table("layer", lambda op: op.layer, page_only=True)
