"""Each engine behind the same two calls, `time` and `logits`. An engine imports its library only when it is in use.

`time` continues equally long prompts greedily, past any stop token. Nothing is kept from earlier calls, but with
`reuse` a lone prompt rolls the cache back to what it shares with the last one, which spares filling a long context.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice, takewhile
from operator import eq
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

Prompts = list[list[int]]


class Timing(NamedTuple):
    prefill_seconds: float  # until every prompt has its first token
    decode_seconds: float  # for the rest


class Ours:
    def __init__(
        self,
        path: str,
        threads: int,
        context: int,
        batch: int,
        speculate: bool = False,
        backend: str = "auto",
        draft_head: bool = True,
    ) -> None:
        import llama_export
        from llama_export.profile.timing import token_times

        self.llm = llama_export.load(path, backend=backend, threads=threads, max_batch=batch, draft_head=draft_head)
        self.speculate, self.token_times = speculate, token_times

    def time(self, prompts: Prompts, count: int, reuse: bool, **sampling: Any) -> Timing:
        options = {"speculate": self.speculate, "reuse_prefix": reuse, **sampling}
        times = np.array(self.token_times(self.llm, prompts, count, **options))
        return Timing(times[:, 0].max(), times.max() - times[:, 0].max())

    def logits(self, token_ids: list[int]) -> np.ndarray:
        return self.llm.logits(token_ids)


class Peer(ABC):
    _last_prompt: tuple[int, ...] = ()

    @abstractmethod
    def generate(self, prompts: Prompts, count: int, kept: int) -> Iterator[Prompts]:
        """Yield once every prompt has its first token, and then yield the tokens. `kept` tokens are in the cache."""

    def time(self, prompts: Prompts, count: int, reuse: bool) -> Timing:
        kept = sum(takewhile(bool, map(eq, self._last_prompt, prompts[0][:-1]))) if reuse else 0
        self._last_prompt = tuple(prompts[0])
        started = perf_counter()
        first, last = (perf_counter() for _ in self.generate(prompts, count, kept))
        return Timing(first - started, last - first)


class GenAI(Peer):
    _CHUNK = 512  # a longer prompt in one call takes gigabytes for its attention scores and logits

    def __init__(self, path: str, threads: int, context: int, batch: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(path)
        # Left alone, it takes one thread of two.
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = genai.Model(config)
        parameters = genai.GeneratorParams(self.model)
        parameters.set_search_options(do_sample=False, min_length=context, max_length=context, batch_size=batch)
        self.generator = genai.Generator(self.model, parameters)

    def _read(self, prompts: Prompts, kept: int) -> None:
        self.generator.rewind_to(kept)
        for start in range(kept, len(prompts[0]), self._CHUNK):
            self.generator.append_tokens(np.array([row[start : start + self._CHUNK] for row in prompts], np.int32))

    def generate(self, prompts: Prompts, count: int, kept: int) -> Iterator[Prompts]:
        self._read(prompts, kept)
        self.generator.generate_next_token()
        yield []
        for _ in range(count - 1):
            self.generator.generate_next_token()
        yield [self.generator.get_sequence(row)[-count:].tolist() for row in range(len(prompts))]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        self._read([token_ids], 0)
        return self.generator.get_output("logits")[0]


class _LlamaApi(Peer):
    """Through the C API, so that no sampler or server is counted against the engine."""

    api: Any
    context: Any
    batch: Any

    @abstractmethod
    def _keep(self, length: int) -> None:
        """Forget all but the first positions."""

    @abstractmethod
    def _logits(self, rows: int) -> np.ndarray:
        """[rows, vocabulary], of the last step."""

    def _configure(self, settings: Any, threads: int, context: int, batch: int) -> None:
        settings.n_ctx = settings.n_batch = context * batch
        settings.n_seq_max = batch
        settings.n_threads = settings.n_threads_batch = threads
        self.batch = self.api.llama_batch_init(context * batch, 0, 1)

    def _step(self, rows: Prompts, start: int, wanted: int = 1) -> np.ndarray:
        batch, at = self.batch, 0
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[at], batch.pos[at], batch.n_seq_id[at] = token, start + offset, 1
                batch.seq_id[at][0], batch.logits[at] = sequence, offset >= len(row) - wanted
                at += 1
        batch.n_tokens = at
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return self._logits(len(rows) * wanted).reshape(len(rows), wanted, -1)

    def generate(self, prompts: Prompts, count: int, kept: int) -> Iterator[Prompts]:
        self._keep(kept)
        steps = [self._step([prompt[kept:] for prompt in prompts], kept).argmax(-1)]
        yield []
        for done in range(count - 1):
            steps.append(self._step(steps[-1].tolist(), len(prompts[0]) + done).argmax(-1))
        yield np.concatenate(steps, axis=1).tolist()

    def logits(self, token_ids: list[int]) -> np.ndarray:
        self._keep(0)
        return self._step([token_ids], 0, len(token_ids))[0]


class LlamaCpp(_LlamaApi):
    def __init__(self, path: str, threads: int, context: int, batch: int, flash: bool = True) -> None:
        import llama_cpp as api

        self.api = api
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        self._configure(settings := api.llama_context_default_params(), threads, context, batch)
        settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = api.llama_init_from_model(model, settings)
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def _keep(self, length: int) -> None:
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), -1, length, -1)

    def _logits(self, rows: int) -> np.ndarray:
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (rows, self.vocab_size))


class IkLlamaCpp(_LlamaApi):
    """With the settings of its own llama-bench, where `repack` is `-rtr`."""

    def __init__(
        self, path: str, threads: int, context: int, batch: int, binaries: str, flash: bool = True, repack: bool = True
    ) -> None:
        from benchmarks.peers.ik_binding import bind

        self.ffi, self.api = _, api = bind(Path(binaries))
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        loading.repack_tensors, loading.flash_attn = repack, flash
        if not (model := api.llama_model_load_from_file(path.encode(), loading)):
            raise RuntimeError(f"ik_llama.cpp cannot load {path}")
        self._configure(settings := api.llama_context_default_params(), threads, context, batch)
        settings.flash_attn = flash
        self.context = api.llama_init_from_model(model, settings)
        self.vocab_size = api.llama_n_vocab(model)

    def _keep(self, length: int) -> None:
        self.api.llama_kv_cache_seq_rm(self.context, -1, length, -1)

    def _logits(self, rows: int) -> np.ndarray:
        values = self.ffi.buffer(self.api.llama_get_logits(self.context), 4 * rows * self.vocab_size)
        return np.frombuffer(values, np.float32).reshape(rows, -1)


class LlamaCppLookup(Peer):
    """llama-cpp-python's prompt lookup, for one prompt at a time."""

    def __init__(self, path: str, threads: int, context: int, batch: int, draft: int = 10) -> None:
        from llama_cpp import Llama
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        lookup = LlamaPromptLookupDecoding(num_pred_tokens=draft)
        self.llm = Llama(
            path,
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            draft_model=lookup,
            logits_all=True,
            verbose=False,
        )

    def generate(self, prompts: Prompts, count: int, kept: int) -> Iterator[Prompts]:
        (prompt,) = prompts
        if not kept:
            self.llm.reset()
        tokens = self.llm.generate(prompt, temp=0, repeat_penalty=1)
        first = next(tokens)
        yield []
        yield [[first, *islice(tokens, count - 1)]]


class Transformers(Peer):
    """It reads every prompt whole."""

    def __init__(self, path: str, threads: int, context: int, batch: int, dtype: str = "float32") -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.torch, self.model = torch, AutoModelForCausalLM.from_pretrained(Path(path), dtype=dtype)

    def generate(self, prompts: Prompts, count: int, kept: int) -> Iterator[Prompts]:
        output = self.model(self.torch.tensor(prompts), logits_to_keep=1)
        steps = [output.logits.argmax(-1)]
        yield []
        for _ in range(count - 1):
            steps.append(self.model(steps[-1], past_key_values=output.past_key_values).logits.argmax(-1))
        yield self.torch.cat(steps, dim=1).tolist()

    def logits(self, token_ids: list[int]) -> np.ndarray:
        return self.model(self.torch.tensor([token_ids])).logits[0].float().numpy()


ENGINES = {
    "ours": Ours,
    "genai": GenAI,
    "llama.cpp": LlamaCpp,
    "ik_llama.cpp": IkLlamaCpp,
    "llama.cpp lookup": LlamaCppLookup,
    "transformers": Transformers,
}
