"""Whether an artifact gives the same tokens with its draft head as without."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llama_export.artifact.manifest import Manifest
from llama_export.backends.selection import why_not_runnable
from llama_export.draft.trial import both_ways
from llama_export.generation.results import Result
from llama_export.loading import load
from llama_export.progress import log
from llama_export.verify.results import DraftCheck, Report
from llama_export.verify.stages import Runtimes
from llama_torch.errors import Error

_WAYS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0},
}
_NEW_TOKENS = 32
# Most backends round a step of several tokens differently from one of a single token.
_ROUNDING = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.5}
_QUANTIZED_ROUNDING = 1.0


def check_draft_head(
    report: Report, folder: Path, manifest: Manifest, prompts: Sequence[Sequence[int]], runtimes: Runtimes
) -> None:
    """Generate as users do, greedily and with a seed, and add the outcome to the report."""
    _, backend, device, threads = runtimes
    if backend != "torch" and why_not_runnable(folder, manifest, device):
        return report.notes.append("The draft head was NOT run, since the model's own runtime cannot run here.")
    log.info("Generating with and without the draft head")
    try:
        with load(folder, backend=backend, device=device, threads=threads) as llm:  # type: ignore[arg-type]
            if not (head := llm.loop.head):
                return report.notes.append("The draft head was NOT run: this backend does not use it.")
            rounding = _QUANTIZED_ROUNDING if manifest.quantization else _ROUNDING[manifest.dtype]
            limit = 0 if llm.backend.limits.repeatable else rounding
            options = {"max_new_tokens": _NEW_TOKENS, "ignore_eos": True, "logprobs": 1}
            pairs = [(way, *both_ways(llm, each, **options, **_WAYS[way])) for way in _WAYS for each in prompts]
    except Error as error:
        return report.failures.append(f"It cannot generate with its draft head: {error}")
    changed = sorted({way for way, plain, drafted in pairs if not _alike(plain, drafted, limit, way == "greedy")})
    same = sum(plain.token_ids == drafted.token_ids for _, plain, drafted in pairs)
    drafted, accepted = (sum(getattr(pair[2], f"{kind}_tokens") for pair in pairs) for kind in ("drafted", "accepted"))
    report.draft_head = DraftCheck(len(pairs), same, drafted, accepted, passed=not changed)
    if changed:
        report.failures.append(f"Speculation changes {' and '.join(changed)} output. Run it with --no-speculate.")
    elif not (drafted and head.has_run):  # prompt lookup drafts too
        report.notes.append("The draft head was NOT checked: no guess of its promised a gain here, so none was tried.")
    else:
        rest = "" if same == len(pairs) else ", and the others part only where rounding explains it"
        report.remarks.append(
            f"With its draft head, {same} of {len(pairs)} greedy and sampled answers are the same as without{rest}. "
            f"It accepted {accepted:,} of {drafted:,} drafted tokens."
        )


def _alike(plain: Result, drafted: Result, limit: float, greedy: bool) -> bool:
    """Up to and at the first token that differs, both chose after the same text, so their odds must be alike."""
    if not limit:
        return plain.logprobs == drafted.logprobs
    for ours, theirs in zip(drafted.logprobs or (), plain.logprobs or (), strict=True):
        best, their_best = (max(each.top.values()) for each in (ours, theirs))
        if abs(best - their_best) > limit or (greedy and ours.logprob < best):
            return False
        if ours.token_id != theirs.token_id:
            break
        if abs(ours.logprob - theirs.logprob) > 2 * limit:
            return False
    return True
