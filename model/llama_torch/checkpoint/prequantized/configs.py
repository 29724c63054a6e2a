"""Each library's quantization config as a `Scheme`. Whatever gives the weights another meaning is refused."""

import re
from collections.abc import Callable

from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.folder import CONFIG, Folder
from llama_torch.checkpoint.prequantized.scheme import EVERY_MATRIX, WHOLE, Codes, Scheme

_CURE = "Export the unquantized model instead."
_INPUTS, _CACHE = "activations", "KV cache"
_MODELOPT = {"FP8": Codes("fp8", WHOLE), "FP8_PER_CHANNEL_PER_TOKEN": Codes("fp8")}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_COMPRESSED_TYPES = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}


def read_scheme(folder: Folder) -> Scheme | None:
    config = folder.fields(CONFIG)
    fields = config.section("quantization_config" if config.get("quantization_config") else "compression_config")
    if not fields.get("quant_method") and (own := folder.fields("hf_quant_config.json")).values:
        return _modelopt(own.section("quantization"))
    if not fields.values:  # AutoGPTQ's own file
        fields = folder.fields("quantize_config.json")
        if not fields.values:
            return None
        fields = fields.with_defaults({"quant_method": "gptq"})
    method = fields.typed("quant_method", str, "").lower()
    if method == "bitsandbytes":
        raise fields.refuse(
            "quant_method",
            "That cannot be read. Export the 16-bit model that this was made from: "
            "an adapter that was trained on this one merges into it with --lora.",
        )
    if method not in _READERS:
        raise fields.refuse("quant_method", f"The methods that can be read are {', '.join(_READERS)}. {_CURE}")
    return _READERS[method](fields)


def _gptq_or_awq(fields: Fields) -> Scheme:
    method = fields.typed("quant_method", str).lower()
    keys = ["version", "format"] if method == "awq" else ["checkpoint_format", "format"]
    layouts = ["gemm"] if method == "awq" else ["gptq", "gptq_v2"]
    key = next((key for key in keys if fields.get(key)), keys[0])
    if (layout := fields.typed(key, str, layouts[0]).lower()) not in layouts or fields.get("is_marlin_format"):
        raise fields.refuse(
            key if layout not in layouts else "is_marlin_format", f"Only {' and '.join(layouts)} can be read."
        )
    widths = [4] if method == "awq" else [4, 8]
    if (bits := fields.count("bits", 4)) not in widths:
        raise fields.refuse("bits", f"Only {' and '.join(map(str, widths))} can be read. {_CURE}")
    if not (group := fields.count("group_size", 128, least=-1)):
        raise fields.refuse("group_size", "It must be positive, or -1.")
    _refuse_steps(fields, "rotation", "adapter")  # GPTQModel's
    overrides = fields.typed("dynamic", dict, {}).values()
    if any(isinstance(each, dict) and each.keys() & {"bits", "group_size"} for each in overrides):
        raise fields.refuse("dynamic", f"Every matrix must have the same bits and group size. {_CURE}")
    reordered = fields.flag("desc_act") and not fields.flag("static_groups") and group > 0
    codes = Codes(f"int{bits}", 1, max(group, WHOLE), zero_points=True, reordered=reordered)
    ones = (2**32 - 1) // (2**bits - 1)  # a word with 1 in each place
    return Scheme(method, {EVERY_MATRIX: codes}, ones if layout == "gptq" else 0)


def _fp8(fields: Fields) -> Scheme:
    """In blocks, as transformers and Qwen3 have it; without a block size, one scale a matrix, as AutoFP8 wrote."""
    codes = Codes("fp8", *(_block(fields, "weight_block_size") if fields.get("weight_block_size") else (WHOLE, WHOLE)))
    cache = [_CACHE] if fields.get("kv_cache_scheme") else []
    return Scheme("fp8", {EVERY_MATRIX: codes, "Embedding": codes}, also_rounds=(_INPUTS, *cache))


def _fbgemm(_: Fields) -> Scheme:
    return Scheme("fbgemm_fp8", {EVERY_MATRIX: Codes("fp8")}, also_rounds=(_INPUTS,))


def _modelopt(fields: Fields) -> Scheme:
    """From config.json, or from hf_quant_config.json, which is all that earlier versions wrote."""
    cache = (_CACHE,) if fields.get("kv_cache_quant_algo") or fields.get("kv_cache_scheme") else ()
    if cache and not fields.get("quant_algo"):
        return Scheme("modelopt", {}, also_rounds=cache)
    if not (codes := _MODELOPT.get(fields.typed("quant_algo", str, "").upper())):
        raise fields.refuse("quant_algo", f"Only {' and '.join(_MODELOPT)} can be read. {_CURE}")
    return Scheme("modelopt", {EVERY_MATRIX: codes}, also_rounds=(_INPUTS, *cache))


def _compressed_tensors(fields: Fields) -> Scheme:
    """Its `ignore` list needs no reading: a module that it names has no scales in the files."""
    _refuse_steps(fields, "transform_config")
    if (sparsity := fields.section("sparsity_config")).get("format") not in (None, "dense"):
        raise sparsity.refuse("format", "Weights that are stored sparse cannot be read. Save them dense.")
    groups, inputs = fields.section("config_groups"), False
    targets: dict[str, Codes] = {}
    for group in map(groups.section, groups.values):
        inputs |= bool(group.get("input_activations") or group.get("output_activations"))
        if not group.get("weights"):
            continue
        stated = group if group.get("format") else fields
        if stated.get("format") not in _COMPRESSED_FORMATS:
            cure = "Save the model with save_compressed=True." if stated.get("format") == "dense" else _CURE
            raise stated.refuse("format", f"The formats that can be read are {', '.join(_COMPRESSED_FORMATS)}. {cure}")
        targets |= dict.fromkeys(_targets(group), _compressed_codes(group.section("weights")))
    rounded = {_INPUTS: inputs, _CACHE: fields.get("kv_cache_scheme")}
    return Scheme("compressed-tensors", targets, also_rounds=tuple(name for name in rounded if rounded[name]))


def _targets(group: Fields) -> list[str]:
    targets = list(map(str, group.typed("targets", list)))
    try:
        for target in targets:
            re.compile(target[3:] if target.startswith("re:") else "")
    except re.error as cause:
        raise group.refuse("targets", f"What follows re: must be a regular expression ({cause}).") from None
    return targets


def _compressed_codes(fields: Fields) -> Codes:
    kind, bits = fields.typed("type", str, "int").lower(), fields.count("num_bits", 8)
    if (kind, bits) not in _COMPRESSED_TYPES:
        key = "num_bits" if kind in ("int", "float") else "type"
        raise fields.refuse(key, f"Only integers of 4 or 8 bits and floats of 8 can be read. {_CURE}")
    if fields.get("scale_dtype") == "torch.uint8":
        raise fields.refuse("scale_dtype", f"MX formats cannot be read. {_CURE}")
    size = fields.count("group_size", 0, least=-1)
    strategy = fields.typed("strategy", str, {0: "tensor", -1: "channel"}.get(size, "group")).lower()
    if strategy == "block":
        block = _block(fields, "block_structure")
    elif strategy == "group":
        block = 1, fields.count("group_size")
    elif strategy in ("channel", "tensor"):
        block = (1 if strategy == "channel" else WHOLE), WHOLE
    else:
        raise fields.refuse("strategy", f"Only tensor, channel, group and block can be read. {_CURE}")
    reordered = strategy == "group" and fields.get("actorder") in (True, "group", "dynamic")
    return Codes(_COMPRESSED_TYPES[kind, bits], *block, not fields.flag("symmetric", True), reordered)


def _block(fields: Fields, key: str) -> tuple[int, int]:
    sizes = fields.typed(key, list)
    if len(sizes) != 2 or not all(type(size) is int and 0 < size < 2**31 for size in sizes):
        raise fields.refuse(key, "It must be two positive whole numbers.")
    return sizes[0], sizes[1]


def _refuse_steps(fields: Fields, *keys: str) -> None:
    for key in keys:
        if fields.get(key):
            raise fields.refuse(key, f"That can add a step at run time which no target has. {_CURE}")


_READERS: dict[str, Callable[[Fields], Scheme]] = {
    "gptq": _gptq_or_awq,
    "awq": _gptq_or_awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}
