"""`train-draft` on a GPU: a small random model answers on the Triton kernels, and its head trains there."""

from pathlib import Path

import torch
import transformers

import llama_export
from benchmarks import gpu_backends
from benchmarks.gpu_jobs import Figures
from benchmarks.shapes import random_model
from llama_export.artifact.manifest import read_manifest
from llama_export.verify.draft_head import check_draft_head
from llama_export.verify.results import Report
from llama_export.verify.stages import Runtimes

_MODEL = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_LEAST_RIGHT = 0.2  # an untrained head guesses one token in 512


def figures(work: Path, minutes: float = 0.4) -> Figures:
    transformers.logging.disable_progress_bar()
    model = random_model(_MODEL)
    for layer in model.model.layers:  # so that it goes mostly by its last token, which can be learnt in seconds
        layer.self_attn.o_proj.weight *= 0.01
    model.lm_head.weight *= 3
    model.to(torch.bfloat16).save_pretrained(work / "small")
    folder = llama_export.export(
        work / "small", work / "drafting", max_context=256, **gpu_backends.export_options("triton")
    )
    (prompts := work / "prompts.jsonl").write_text("".join(f"[1, {token}]\n" for token in range(3, 500)))
    [trial] = llama_export.train_draft(folder, minutes=minutes, prompts=prompts, backend="torch")
    manifest = read_manifest(folder)
    training = manifest.draft_head["training"]
    yield "training", {"passed": [*training["first_guesses"].values()][-1] > _LEAST_RIGHT, **training, **vars(trial)}

    report = Report(artifact="", model="", revision=None, adapter=None, date="", version="", target="", precision="")
    check_draft_head(report, folder, manifest, [[1, 9], [1, 30, 7]], Runtimes(True, "torch", 0, None))
    yield "same tokens", {"passed": not report.failures, "found": report.failures + report.notes + report.remarks}
