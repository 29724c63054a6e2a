"""A checkpoint as transformers and PEFT load it, for `--against transformers`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from llama_torch.checkpoint import read_quantization
from llama_torch.checkpoint.adapter import Adapter
from llama_torch.checkpoint.layout import SCORE
from llama_torch.config import CLASSIFY, EMBED, GENERATE, Config
from llama_torch.errors import Error

_CLASSES = {GENERATE: "AutoModelForCausalLM", EMBED: "AutoModel", CLASSIFY: "AutoModelForSequenceClassification"}
_DEQUANTIZING = {"compressed-tensors": "CompressedTensorsConfig", "fp8": "FineGrainedFP8Config"}


def load_pretrained(source: Mapping[str, str | None], config: Config) -> Any:
    """Whole and in fp32, with any adapter merged by PEFT."""
    if source.get("rope_scaling"):
        raise Error("transformers knows nothing of the --rope-scaling given at export. Leave --against out.")
    name, revision, lora = str(source["model"]), source.get("revision"), source.get("lora")
    try:
        import transformers

        if lora:
            from peft import PeftModel
    except ImportError as cause:
        raise Error(f"--against transformers needs {cause.name}. Install it: pip install {cause.name}") from None

    options: dict[str, Any] = {"num_labels": len(config.labels)} if config.task == CLASSIFY else {}
    with loading(name):
        if (scheme := read_quantization(name, revision)) and scheme.also_rounds:  # which the artifact does not
            if scheme.method not in _DEQUANTIZING:
                raise Error(f"transformers cannot dequantize a {scheme.method} checkpoint. Leave --against out.")
            options["quantization_config"] = getattr(transformers, _DEQUANTIZING[scheme.method])(dequantize=True)
        model, found = getattr(transformers, _CLASSES[config.task]).from_pretrained(
            name, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
        )
        # It makes up random values for what it does not find. A classifier's head may come with its adapter.
        if missing := sorted(set(found["missing_keys"]) - {SCORE}):
            raise ValueError(f"it does not find {missing[0]} under the name that it was saved with")
        if lora:
            model.resize_token_embeddings(config.vocab_size, mean_resizing=False)  # an adapter may bring new tokens
            model = PeftModel.from_pretrained(model, str(Adapter.named(lora).folder.path)).merge_and_unload()
    return model


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, RuntimeError) as cause:
        raise Error(f"transformers cannot load {name} ({cause}). Leave --against out.") from None
