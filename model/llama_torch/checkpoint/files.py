"""Weight files. Opening one finds where each tensor lies; reading a tensor touches those bytes alone."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.folder import Folder
from llama_torch.checkpoint.names import policy_weights, with_model_prefix
from llama_torch.checkpoint.pickled import open_archive
from llama_torch.checkpoint.stored import InFile, StoredTensors, damaged
from llama_torch.errors import Error

# In the order that transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


def holds_model(folder: Folder) -> bool:
    """TRL saves an adapter's value head beside it, in a file that is named like a whole model's."""
    path = next(filter(None, map(folder.find, WEIGHT_FILES)), None)
    return path is not None and (path.suffix == ".json" or bool(policy_weights(open_file(path), str(folder))))


def open_weights(folder: Folder, config: Fields) -> StoredTensors:
    """The tensors of a Hugging Face checkpoint, in one file or in the shards that an index names."""
    names = list(WEIGHT_FILES)
    if config.get("transformers_weights"):
        names = [config.typed("transformers_weights", str)]
    elif (gptq := folder.fields("quantize_config.json")).values:
        usual = f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"  # AutoGPTQ's own naming
        names.append(f"{gptq.get('model_file_base_name') or usual}.safetensors")
    path = next(filter(None, (folder.find(name, large=True) for name in names)), None)
    if path is None:
        raise Error(f"{folder} has no weights: none of {', '.join(names)}. Download or save the whole model.")
    weights = _open_shards(folder, Fields.read(path)) if path.suffix == ".json" else open_file(path)
    weights = policy_weights(weights, str(folder))
    return {with_model_prefix(name): tensor for name, tensor in weights.items()}


def _open_shards(folder: Folder, index: Fields) -> StoredTensors:
    homes = index.section("weight_map")
    shards = sorted({homes.typed(name, str) for name in homes.values})
    folder.fetch(shards, large=True)
    weights: StoredTensors = {}
    for shard in shards:
        if not (path := folder.path / shard).is_file():
            raise Error(f"{path} is missing, and {index.source} names it. Download or copy the whole model.")
        weights |= {name: tensor for name, tensor in open_file(path).items() if homes.get(name) in (None, shard)}
    return weights


def open_file(path: Path) -> StoredTensors:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise Error(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    return _open_safetensors(path) if path.suffix == ".safetensors" else open_archive(path)


def _open_safetensors(path: Path) -> StoredTensors:
    try:
        # The library checks the header against the file. It cannot read into a buffer of ours, so `InFile` does that.
        with safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except SafetensorError as cause:
        raise damaged(path, str(cause)) from None
    header.pop("__metadata__", None)
    weights: StoredTensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise Error(f"{path} holds {name} as {entry['dtype']}. Use a checkpoint saved in fp32, fp16 or bf16.")
        weights[name] = InFile(tuple(entry["shape"]), _DTYPES[entry["dtype"]], path, start + entry["data_offsets"][0])
    return weights
