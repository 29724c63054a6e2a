"""What a profile comes to, in plain words."""

from collections.abc import Iterator

from llama_export.profile.results import Point, Profile, Report
from llama_export.report.blocks import Verdict

_NOISE = 1.05  # two speeds closer than this are called alike
_MOST_OF_THE_BANDWIDTH = 0.7


def conclusion(report: Report, named: dict[str, Profile]) -> Verdict:
    """By each artifact's first size: the fewest requests, and the shortest prompt."""
    ranked = sorted(named, key=lambda name: -_speed(named[name].points[0]))
    lines = [_headline(ranked, named), *(" ".join(_findings(name, named[name])) for name in ranked)]
    if not report.changes:
        return Verdict(lines[0], None, lines[1:])
    worse = [change for change in report.changes if not change.passed]
    if not worse:
        return Verdict("PASS: no figure is worse than the baseline by more than the tolerance.", True, lines)
    worst = max(worse, key=lambda change: change.worse_by)
    text = f"FAIL: {len(worse)} of {len(report.changes)} figures regressed, the worst by {worst.worse_by:.0%}"
    return Verdict(f"{text} ({worst.figure}).", False, lines)


def _speed(point: Point) -> float:
    return point.decode_tokens_per_second or point.tokens_per_second


def _verb(point: Point) -> str:
    return "writes" if point.new_tokens else "reads"


def _headline(ranked: list[str], named: dict[str, Profile]) -> str:
    point, *slower = (named[name].points[0] for name in ranked)
    requests = "one request" if point.batch == 1 else f"{point.batch} requests together"
    text = f"{ranked[0]} {_verb(point)} {_speed(point):,.0f} tokens a second for {requests}"
    if slower:
        ratio = _speed(point) / _speed(slower[0])
        text += f", {'about' if ratio < _NOISE else f'{ratio:.1f} times'} as fast as {ranked[1]}"
    return f"{text}."


def _findings(name: str, profile: Profile) -> Iterator[str]:
    first = profile.points[0]
    longest = max((p for p in profile.points if p.batch == first.batch), key=lambda p: p.prompt_tokens)
    memory, kind = (
        (profile.peak_device_bytes, "GPU memory") if profile.peak_device_bytes else (profile.peak_host_bytes, "RAM")
    )
    answers = "starts to answer" if first.new_tokens else "answers"
    yield (
        f"{name} {answers} a {longest.prompt_tokens:,}-token prompt in {longest.first_token_ms.p50:,.0f} ms, "
        f"and takes {memory / 1e6:,.0f} MB of {kind}."
    )
    if (largest := max(profile.points, key=lambda point: point.batch)).batch > first.batch:
        yield f"For {largest.batch} requests together it {_verb(largest)} {_speed(largest):,.0f} tokens a second."
    if trial := profile.draft_head:
        yield f"With its draft head, on {trial.prompts} open-ended prompts, {trial}."
    if (share := first.bandwidth_share or 0) >= _MOST_OF_THE_BANDWIDTH:
        cure = "a smaller model" if profile.precision == "int4" else "fewer bits a weight (--quantize)"
        yield f"It uses {share:.0%} of the memory's bandwidth, so a much faster answer takes {cure}."
