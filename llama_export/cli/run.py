"""`llama-export run`: one prompt, a file of prompts, or a chat."""

import json
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llama_export import Error
from llama_export.cli.options import (
    Artifact,
    BackendName,
    ChatTemplateFile,
    Device,
    Json,
    MaxBatch,
    Threads,
    UseDraftHead,
)

if TYPE_CHECKING:
    from llama_export.generation.inputs import Entry
    from llama_export.generation.llm import LLM
    from llama_export.generation.request import Request
    from llama_export.generation.results import Result


def _sampling(help: str, default: str | bool = "the checkpoint's") -> Any:
    return typer.Option(help=help, show_default=default)


def run(
    folder: Artifact,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Without one: a chat on a terminal, else standard input.")
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", metavar="FILE", help="Prompts, as lines of text, JSON or CSV; - is standard input."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    chat_template: ChatTemplateFile = None,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help='Variables of the template, such as {"enable_thinking": false}.')
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    ids: Annotated[bool, typer.Option("--ids", help="Prompts and output are token ids, such as 1,15,7.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate.")] = None,
    min_tokens: Annotated[int | None, typer.Option(help="Allow no stop token before this many.")] = None,
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens that hold this much probability.")] = None,
    min_p: Annotated[float | None, _sampling("Keep tokens with this share of the best one's probability.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, discourage every token seen so far.")] = None,
    presence_penalty: Annotated[float | None, _sampling("Lower the logit of each token generated.", "0")] = None,
    frequency_penalty: Annotated[float | None, _sampling("Likewise, once for each time it was.", "0")] = None,
    seed: Annotated[int | None, _sampling("Make sampling repeatable.", False)] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. May be repeated.")
    ] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the model's stop tokens.")] = False,
    json_schema: Annotated[Path | None, typer.Option(metavar="FILE", help="Hold the output to a JSON schema.")] = None,
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="With --json: log-probabilities, and N alternatives for each token.")
    ] = None,
    prompt_logprobs: Annotated[int | None, typer.Option(metavar="N", help="Likewise for the prompt.")] = None,
    speculate: Annotated[bool, typer.Option(help="Check several drafted tokens in one step.")] = True,
    draft: Annotated[Path | None, typer.Option(metavar="DIR", help="A smaller artifact to draft with.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="To embed: the checkpoint's prompt to put first, such as query.")
    ] = None,
    dimensions: Annotated[int | None, typer.Option(help="To embed: keep this many of the first values.")] = None,
    truncate_prompt_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="To embed or classify: cut texts to N tokens; -1 to the context.")
    ] = None,
    draft_head: UseDraftHead = True,
    max_batch: MaxBatch = None,
    backend: BackendName = "auto",
    device: Device = 0,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Generate text from an artifact; or embed or classify, if its model does that."""
    from llama_export.generation.inputs import parse_ids, parse_json, read_entries, read_schema
    from llama_export.generation.options import Options
    from llama_export.generation.text import is_chat
    from llama_export.generation.text_files import read_text
    from llama_export.loading import batch_for_many, load

    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "min_tokens": min_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "stop": stop or None,
        "ignore_eos": ignore_eos,
        "json_schema": read_schema(json_schema) if json_schema else None,
        "chat_template_kwargs": parse_json(chat_template_kwargs, "--chat-template-kwargs")
        if chat_template_kwargs
        else None,
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
        "speculate": speculate,
    }
    Options.resolve(options, {})  # mistakes are refused before the model loads
    pooling = {"prompt_name": prompt_name, "dimensions": dimensions, "truncate_prompt_tokens": truncate_prompt_tokens}
    if prompt is not None and input_file:
        raise Error("Give a PROMPT or --input, not both.")
    if system is not None and (raw or ids):
        raise Error("--system needs the chat template, so it cannot go with --raw or --ids.")
    if (logprobs, prompt_logprobs) != (None, None) and not (as_json or input_file):
        raise Error("Log-probabilities are part of the JSON result. Add --json.")
    template = read_text(chat_template) if chat_template else None
    entries = read_entries(input_file) if input_file else None
    if prompt is None and entries is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = read_text(Path("-")).removesuffix("\n") if sys.stdin else ""
    if prompt == "" and not raw:  # an unset variable, or an empty pipe; a raw model can start from its BOS
        raise Error("There is no prompt. Give one as an argument, on standard input or with --input.")

    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if entries and not max_batch:
        max_batch = batch_for_many(folder, backend, device)
    with load(
        folder,
        backend=backend,
        device=device,
        threads=threads,
        draft=draft,
        draft_head=draft_head,
        max_batch=max_batch,
        chat_template=template,
    ) as llm:
        if llm.manifest.text.pooling:
            stated = options | {"ignore_eos": ignore_eos or None, "speculate": None, "system": system}
            return _pool(llm, prompt, entries, stated | pooling, ids)
        if name := next((name for name, value in pooling.items() if value is not None), None):
            raise Error(f"--{name.replace('_', '-')} is not for a model that generates text. Leave it out.")
        chat = system is not None or (not raw and not ids and bool(llm.manifest.text.chat_template))
        opening = [] if system is None else [{"role": "system", "content": system}]

        def prepare(given: Any, history: list[dict[str, str]] = opening, /, **overrides: Any) -> "Request":
            if isinstance(given, str) and ids:
                given = parse_ids(given)
            elif isinstance(given, str) and chat:
                given = [*history, {"role": "user", "content": given}]
            elif is_chat(given) and given[0].get("role") != "system":
                given = [*opening, *given]
            return llm.prepare(given, **{**options, **overrides})

        def answer(request: "Request") -> "Result":
            return _answer(llm, request, as_json, ids)

        if entries is not None:
            _answer_all(llm, entries, [entry.prepare(prepare) for entry in entries])
        elif prompt is not None:
            answer(prepare(prompt))
        else:
            _converse(prepare, answer, opening)


def _print_json(fields: dict[str, Any]) -> None:
    print(json.dumps(fields), flush=True)


def _pool(llm: "LLM", prompt: str | None, entries: list["Entry"] | None, options: dict[str, Any], ids: bool) -> None:
    from llama_export.cli.run_pooled import described, preparer

    prepare = preparer(llm, options, ids)
    if entries is not None:
        requests = [entry.prepare(prepare) for entry in entries]
        _answer_all(llm, entries, requests, lambda request, _: described(llm, request))
    elif prompt is not None:
        [_] = llm.results([request := prepare(prompt)])
        _print_json(described(llm, request))
    else:
        raise Error(f"This model does not chat. Give it a PROMPT to {llm.manifest.config.task}, or --input.")


def _answer_all(
    llm: "LLM",
    entries: list["Entry"],
    requests: list["Request"],
    describe: Callable[[Any, "Result"], dict[str, Any]] = lambda _, result: asdict(result),
) -> None:
    """A line that fails gets its error in place of a result, and the others are answered all the same."""
    from llama_export.generation.batch_progress import counted

    failures = []
    endings = (update for update in llm.updates(requests, raising=False) if update.result or update.error)
    shown = endings if sys.stdout.isatty() else counted(endings, len(entries))  # on a terminal, the results show it
    for entry, request, ending in zip(entries, requests, shown, strict=True):
        if ending.result:
            _print_json(entry.labels | describe(request, ending.result))
        else:
            _print_json(entry.labels | {"error": str(ending.error)})
            failures.append(f"{entry.place}: {ending.error}")
    if failures:
        raise Error(f"{len(failures)} of {len(entries)} prompts failed. The first is {failures[0]}")


def _answer(llm: "LLM", request: "Request", as_json: bool, ids: bool) -> "Result":
    separator, reasoned = "", False
    with closing(llm.updates([request])) as updates:
        for update in updates:
            if not (as_json or ids) and (update.reasoning_content or reasoned):
                reasoned = not (update.text or update.result)
                print(update.reasoning_content, end="" if reasoned else "\n\n", file=sys.stderr, flush=True)
            if not as_json:
                piece = separator + ",".join(map(str, update.token_ids)) if ids else update.text
                print(piece, end="", flush=True)
                separator = ","
    result = update.result
    assert result, "the last update holds the result"
    if as_json:
        _print_json(asdict(result))
    else:
        print(flush=True)
        print(_summary(result), file=sys.stderr)
    return result


def _summary(result: "Result") -> str:
    count, first = len(result.token_ids), result.first_token_seconds or 0
    speed = f", first in {first:.2f} s, then {(count - 1) / (result.seconds - first):.1f} a second" if count > 1 else ""
    ending = {"length": "; reached --max-new-tokens", "context": "; the context is full"}.get(result.finish_reason, "")
    return f"[{count} token{'s' * (count != 1)}{speed}{ending}]"


def _converse(
    prepare: Callable[..., "Request"], answer: Callable[["Request"], "Result"], opening: list[dict[str, str]]
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)

    print("/clear starts again, Ctrl-C interrupts a reply, Ctrl-D leaves.", file=sys.stderr)
    history = opening
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:  # drops the line, as a shell does; one press too many must not lose the chat
            print("\n[Ctrl-D leaves]", file=sys.stderr)
            continue
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            try:
                reply = answer(prepare(line, history)).text
                history = [*history, {"role": "user", "content": line}, {"role": "assistant", "content": reply}]
            except KeyboardInterrupt:
                print("\n[interrupted; this turn is forgotten]", file=sys.stderr)
            except Error as error:
                print(f"{error} /clear starts again.", file=sys.stderr)
