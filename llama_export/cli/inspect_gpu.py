"""The parts of `inspect` that concern a GPU: an engine's plan and memory, and what fits a named card."""

from dataclasses import asdict
from typing import Any

from llama_export import cards, sizing
from llama_export.artifact.manifest import ENGINE, Manifest
from llama_export.backends.trt.gpus import dotted
from llama_export.backends.trt.plan import CACHE_COPY, avoidable_waste
from llama_export.cli.sections import section
from llama_export.sizing import readable
from llama_export.targets import TARGETS
from llama_torch.config import Config

Report = dict[str, Any]

_MOST_NAMES = 2  # of kernels, for each op; --json has all
_NAME_WIDTH = 28


def memory_report(manifest: Manifest) -> Report:
    parts = sizing.artifact_gpu_bytes(manifest)
    return {**parts, "total": sum(parts.values())}


def card_report(
    name: str, config: Config, dtype: str | None, quantize: str | None, context: int, batch: int, ranks: int = 1
) -> Report:
    card = cards.find_card(name)
    if dtype is None:  # as export would advise
        dtype = "bf16" if config.dtype != "fp16" and not cards.lacks(card.capability, "bf16", None) else "fp16"
    formats = [quantize] if quantize else [None, *TARGETS["tensorrt"].formats]
    fits = [asdict(cards.fit(card, config, dtype, each, context, batch, ranks)) for each in formats]
    return {
        "estimate": True,
        **asdict(card),
        "context": context,
        "batch": batch,
        "tensor_parallel": ranks,
        "precisions": fits,
    }


def engine_on_card(name: str, manifest: Manifest) -> Report:
    """This very engine, by its own size and plan."""
    assert manifest.engine is not None
    card, plan = cards.find_card(name), manifest.engine.get("plan")
    steps = [step for step in plan["steps"] if step["tokens"] == 1] if plan else []
    return {
        "built_for_it": dotted(card.capability) in manifest.engine["gpus"],
        "unsupported": cards.lacks(card.capability, manifest.dtype, manifest.quantized, manifest.tensor_parallel),
        "fits": memory_report(manifest)["total"] <= card.memory_gb * sizing.GB,
        "ceilings": [{"context": step["context"], "tokens_a_second": card.ceiling(step["bytes"])} for step in steps],
    }


def show_memory(memory: Report, ranks: int) -> None:
    title = "GPU memory needed" + f" by each of {ranks} ranks" * (ranks > 1)
    section(title, [(part, readable(size)) for part, size in memory.items()])


def show_plan(engine: Report) -> None:
    if not (plan := engine.get("plan")):
        why = "this TensorRT's list of kernels could not be read"
        if "plan" not in engine:
            why = "an earlier llama-export built this engine, wastefully. `llama-export build` makes a better one"
        section(f"Plan of {ENGINE}", [], f"Unknown: {why}.")
        return
    avoidable = avoidable_waste(plan, engine["cache_access"])
    for name, profile in plan["profiles"].items():
        rows = [(op, str(sum(counts.values())), _names(counts)) for op, counts in profile["kernels"].items()]
        notes = [f"WASTEFUL: {kind} ({profile['waste'][kind]})" for kind in avoidable.get(name, ())]
        if CACHE_COPY in profile["waste"] and CACHE_COPY not in avoidable.get(name, ()):
            notes.append("It copies the cache's rows in use. TensorRT has no form of this step that moves less.")
        section(f"Kernels of a {name} step", rows, *(notes or ["Attention is fused; no matrix or cache is copied."]))
    steps = [
        (
            "decode" if step["tokens"] == 1 else f"check a draft, {step['tokens']} tokens",
            f"{step['context']:,}",
            *(readable(step[key]) for key in ("bytes", "least_bytes")),
            f"{step['bytes'] / step['least_bytes']:.2f}",
        )
        for step in plan["steps"]
    ]
    section(
        "Bytes moved by a step of one sequence (from the plan, not timed)",
        [("step", "context", "moved", "least possible", "ratio"), *steps],
    )


def _names(counts: dict[str, int]) -> str:
    commonest = sorted(counts, key=lambda name: -counts[name])
    short = [name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..." for name in commonest]
    return ", ".join(short[:_MOST_NAMES]) + (f" and {more} more" if (more := len(short[_MOST_NAMES:])) else "")


def show_card(card: Report) -> None:
    context, batch = f"{card['context']:,} tokens", f"batch {card['batch']}"
    rows: list[tuple[str, ...]] = [
        ("precision", "needs", "fits", "longest context", "largest batch", "ceiling, tokens/s")
    ]
    split = f", for each of {card['tensor_parallel']} ranks" * (card["tensor_parallel"] > 1)
    notes = []
    for fit in card["precisions"]:
        sizes = (f"{fit[key]:,}" if fit[key] else "-" for key in ("longest_context", "largest_batch"))
        ceiling = f"{fit['ceiling_tokens_a_second']:,.0f}" if fit["longest_context"] else "-"
        rows.append((fit["precision"], readable(fit["needed_bytes"]), "yes" if fit["fits"] else "no", *sizes, ceiling))
        notes += [f"{fit['unsupported']}."] if fit["unsupported"] else []
    section(
        f"Estimate for the {card['name']} ({card['memory_gb']} GB, {card['bandwidth_gb']:,} GB/s, "
        f"compute capability {dotted(card['capability'])}) at {context}, {batch}{split}",
        rows,
        *notes,
        f"The longest context is at {batch}, and the largest batch at {context}.",
        f"The ceiling is the bandwidth over a step's bytes, for one sequence at {context}. A real run is slower.",
    )
    if split or not all(fit["fits"] or fit["unsupported"] for fit in card["precisions"]):
        fewest = [
            (fit["precision"], str(fit["fewest_ranks"]), readable(fit["fewest_ranks_bytes"]))
            if fit["fewest_ranks"]
            else (fit["precision"], "none fits", "-")
            for fit in card["precisions"]
        ]
        section("The fewest cards that hold it", [("precision", "--tensor-parallel", "each needs"), *fewest])
    if engine := card.get("engine"):
        runs = "yes" if engine["built_for_it"] else engine["unsupported"] or "no: run `llama-export build` on that GPU"
        ceilings = [
            (f"ceiling at {each['context']:,} tokens", f"{each['tokens_a_second']:,.0f} tokens/s")
            for each in engine["ceilings"]
        ]
        section(
            f"Estimate for this engine on the {card['name']}",
            [("built for it", runs), ("fits", "yes" if engine["fits"] else "no"), *ceilings],
        )
