"""What a draft head gains: ours with it, without it and plain, and the peers, taking turns on each prompt.

Give it artifacts that `llama-export train-draft` has given a head. It ends with the copying tasks and a batch.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import llama_export
from benchmarks.compare import BATCH, FEW_TOKENS, TASK_TOKENS, random_prompts
from benchmarks.peers.entrants import IK, Entrant, peer
from benchmarks.peers.worker import Worker
from benchmarks.tables import markdown
from benchmarks.tasks import GROUNDED, UNTUNED
from llama_export.artifact.manifest import read_manifest
from llama_export.backends.host import default_threads

HEAD, LOOKUP, PLAIN = "With the head", "Without", "Plain"
_SETTINGS = {HEAD: {"speculate": True}, LOOKUP: {"speculate": True, "draft_head": False}, PLAIN: {}}
_WAYS: dict[str, dict[str, Any]] = {"greedy": {}, "temperature 0.7": {"temperature": 0.7, "seed": 0}}
_CONTEXT, _BATCH_TOKENS = 576, 48


def open_ended(
    llm: llama_export.LLM, workers: dict[Entrant, Worker], prompts: list[list[int]], most: int, way: str
) -> list[str]:
    """All the tokens of the answers over all their time. Only with speculation does the text matter, so the other
    engines decode a few tokens at each answer's middle, the peers greedily."""
    seconds, tokens, steps = defaultdict(float), 0, 0
    for prompt in prompts:
        answer = llm.generate(prompt, max_new_tokens=most, **{"temperature": 0} | _WAYS[way])
        count = len(answer.token_ids) - 1
        tokens, steps = tokens + count, steps + count - answer.accepted_tokens
        for entrant, worker in workers.items():
            sampling = _WAYS[way] if entrant.engine == "ours" else {}
            if entrant.settings.get("speculate"):
                seconds[entrant] += worker.time([prompt], count + 1, True, **sampling).decode_seconds
            else:
                middle = random_prompts(1, len(prompt) + max(count - FEW_TOKENS, 0) // 2)
                seconds[entrant] += (
                    worker.time(middle, FEW_TOKENS + 1, True, **sampling).decode_seconds * count / FEW_TOKENS
                )
    rates = {entrant: tokens / taken for entrant, taken in seconds.items()}
    head, lookup, plain, *peers = rates.values()
    best = max((entrant for entrant in rates if entrant.engine != "ours"), key=rates.get, default=None)
    versus = [f"{max(peers):.0f} ({best.column})", f"{head / max(peers):.2f}"] if best else ["", ""]
    ours = [f"{rate:.0f}" for rate in (head, lookup, plain)]
    return [
        f"{len(prompts)} prompts, {way}",
        *ours,
        versus[0],
        f"{head / plain:.2f}",
        versus[1],
        f"{tokens / steps:.2f}",
    ]


def in_turns(name: str, pair: list[Worker], rounds: int, rate: Callable[[Worker], float]) -> list[str]:
    """With the head and without, each going first in every other round."""
    samples = []
    for turn in range(rounds):
        rates = {worker: rate(worker) for worker in (pair[::-1] if turn % 2 else pair)}
        samples.append([rates[worker] for worker in pair])
    ratios = [head / without for head, without in samples]
    rates = [f"{median(column):.0f}" for column in zip(*samples, strict=True)]
    return [name, *rates, f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]


def other_tasks(llm: llama_export.LLM, pair: list[Worker], chats: list[list[int]], rounds: int) -> Iterator[list[str]]:
    """Decoding, since the head has no part in reading a prompt. A batch is timed whole."""
    work = {}
    for task, text in GROUNDED.items():
        prompt = llm.codec.encode([{"role": "user", "content": text}])
        work[task] = [prompt], len(llm.generate(prompt, max_new_tokens=TASK_TOKENS, temperature=0).token_ids)
    work[f"batch of {BATCH} chats"] = chats[:BATCH], _BATCH_TOKENS
    for name, (prompts, count) in work.items():

        def rate(worker: Worker, prompts: list[list[int]] = prompts, count: int = count) -> float:
            timing = worker.time(prompts, count, reuse=True)
            return len(prompts) * count / (sum(timing) if len(prompts) > 1 else timing.decode_seconds)

        yield in_turns(name, pair, rounds, rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="*", choices=["llama.cpp", "genai"], default=["llama.cpp", "genai"])
    parser.add_argument("--ik", type=Path, metavar="BIN", help=f"add {IK}: the bin folder of a build in its checkout")
    parser.add_argument("--prompts", type=int, default=len(UNTUNED))
    parser.add_argument("--new-tokens", type=int, default=TASK_TOKENS)
    parser.add_argument("--rounds", type=int, default=5, help="of the other tasks")
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    peers = {name: {} for name in options.peers} | ({IK: {"binaries": str(options.ik.resolve())}} if options.ik else {})

    for artifact in map(Path.resolve, options.artifacts):
        manifest = read_manifest(artifact)
        if not manifest.draft_head:
            parser.error(f"{artifact} has no draft head. Run `llama-export train-draft {artifact}`.")
        entrants = [Entrant(column, "ours", artifact, settings) for column, settings in _SETTINGS.items()]
        for name, settings in peers.items():
            entrants += peer(name, str(manifest.source["model"]), manifest.precision, **settings)
        with ExitStack() as stack:
            llm = stack.enter_context(llama_export.load(artifact, threads=options.threads))
            workers = {
                each: stack.enter_context(each.start(options.threads, _CONTEXT, BATCH if each.engine == "ours" else 1))
                for each in entrants
            }
            for worker in workers.values():
                worker.time(random_prompts(1, 32), 32)  # to warm up
            chats = [llm.codec.encode([{"role": "user", "content": text}]) for text in UNTUNED]
            rows = [open_ended(llm, workers, chats[: options.prompts], options.new_tokens, way) for way in _WAYS]
            header = [manifest.precision, *_SETTINGS, "Best peer", "To plain", "To the peer", "Tokens a step"]
            print(f"\n{markdown(header, rows)}", flush=True)
            rows = list(other_tasks(llm, [*workers.values()][:2], chats, options.rounds))
            print(f"\n{markdown([manifest.precision, HEAD, LOOKUP, 'Ratio'], rows)}", flush=True)


if __name__ == "__main__":
    main()
