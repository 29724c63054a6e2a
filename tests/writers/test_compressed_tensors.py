"""Checkpoints that compressed-tensors wrote, against the weights that it dequantizes them to."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from llama_export import Error
from llama_export.artifact.manifest import read_manifest
from llama_export.verify import verify
from llama_torch.checkpoint import open_checkpoint, read_config, read_quantization
from tests.checkpoints import tiny_model
from tests.model.parity import edit_json
from tests.quantize.artifacts import SHAPE, export
from tests.writers.checks import assert_read_as, exported, plain_model

DOWN = "model.layers.1.mlp.down_proj"
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
PHI = {"family": "phi3", "partial_rotary_factor": 0.5}


def group(preset, *targets, **weights):
    scheme = quantization.preset_name_to_scheme(preset, [*targets] or ["Linear"])
    return scheme.model_copy(update={"weights": scheme.weights.model_copy(update=weights)})


INT4 = group("W4A16", group_size=32)
CASES = {
    "W4A16": {"groups": [INT4]},
    "W4A16, asymmetric": {"groups": [group("W4A16_ASYM", group_size=64)]},
    "W4A8": {"groups": [group("W4A8", group_size=32)]},
    "W8A16": {"groups": [group("W8A16", strategy="channel", group_size=None)]},
    "W8A16, asymmetric": {"groups": [group("W8A16", strategy="group", group_size=32, symmetric=False)]},
    "W8A8": {"groups": [group("W8A8")]},
    "W8A8, asymmetric": {"groups": [group("W8A8", symmetric=False)]},
    "W8A8, by tensor": {"groups": [group("W8A8", strategy="tensor")]},
    "FP8": {"groups": [group("FP8")], "kv_cache_scheme": CACHE},
    "FP8, by row": {"groups": [group("FP8_DYNAMIC")], "model": {"family": "qwen2"}},
    "FP8, in blocks": {"groups": [group("FP8_BLOCK")]},  # some are cut short
    "only the cache": {"groups": [], "kv_cache_scheme": CACHE},
    "both ends": {"groups": [group("W4A16_ASYM", "Linear", "Embedding", group_size=32)], "ignore": []},
    "tied": {"groups": [INT4], "model": {"tie_word_embeddings": True}},
    "fused": {"groups": [group("W4A16_ASYM", group_size=32)], "model": PHI},
    "fused FP8": {"groups": [group("FP8_DYNAMIC")], "model": PHI},
    "mixed": {
        "groups": [INT4, group("W8A16", "re:.*v_proj", group_size=64, strategy="group"), group("FP8_DYNAMIC", DOWN)],
        "ignore": ["lm_head", r"re:.*\.1\.mlp\.up_proj"],
    },
}


def write(folder, groups, model=None, dtype=torch.float32, **settings):
    """Save a checkpoint with scales from each block's extremes, and return transformers' model of its weights."""
    model = tiny_model(**SHAPE | (model or {})).to(dtype)
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    config = quantization.QuantizationConfig(config_groups=named, **{"ignore": ["lm_head"]} | settings)
    quantization.apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _observe(module, module.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model.float() if dtype != torch.float32 else model)
    return plain_model(folder, model.state_dict())


def _observe(module, args):
    rows, width = module.weight.shape
    block = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or width)
    low, high = (sign * F.max_pool2d(sign * module.weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
    for name, values in zip(("weight_scale", "weight_zero_point"), calculate_qparams(low, high, args), strict=True):
        getattr(module, name).data = values.view_as(getattr(module, name))


def edit_scheme(folder, change):
    scheme = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    change(scheme, scheme["config_groups"]["group_0"])
    edit_json(folder / "config.json", quantization_config=scheme)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_of_the_library(tmp_path, case):
    assert_read_as(write(tmp_path, **CASES[case]), tmp_path)


@pytest.mark.parametrize(
    ("case", "target", "formats"),
    [
        ("both ends", "cpu", ["int4"] * 4),
        ("fused", "onnx", ["int4"] * 4),
        ("W8A8, by tensor", "cpu", ["int8"] * 4),
        ("W8A8, asymmetric", "onnx", ["int8"] * 4),
        ("FP8", "onnx", ["fp8"] * 4),  # Q, K and V each have a scale of their own
        ("fused FP8", "onnx", ["fp8"] * 4),
        ("mixed", "cpu", ["int8", "int4", "fp32", "fp32"]),
        ("mixed", "onnx", ["int8", "int4", "fp32", "fp8"]),
        ("only the cache", "cpu", ["fp32"] * 4),
    ],
)
def test_codes_are_kept_where_the_target_has_their_format(tmp_path, case, target, formats):
    assert exported(write(tmp_path / "model", **CASES[case]), tmp_path / "model", target)[1] == formats


def test_an_adapter_is_merged_into_the_values_and_export_says_the_cost(tmp_path, caplog):
    options = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(write(tmp_path / "base", [INT4]), options)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="base")
    assert exported(adapted.merge_and_unload(), adapter, "cpu")[1] == ["fp32"] * 4
    assert "whose codes cannot hold an adapter. It is dequantized exactly" in caplog.text
    assert read_quantization(str(adapter)) is None  # or `inspect` would size it as int4


def test_an_import_is_verified_as_strictly_as_an_unquantized_model(tmp_path):
    write(tmp_path / "model", **CASES["mixed"])
    report = verify(export(tmp_path / "model", tmp_path / "out"), new_tokens=4, context=20)
    assert report.passed and {comparison.thresholds.kl for comparison in report.comparisons} == {1e-6}


def test_an_engine_takes_fp8_codes_in_the_checkpoints_type(tmp_path):
    write(tmp_path / "model", **CASES["W4A16"] | {"groups": [group("FP8")]}, dtype=torch.bfloat16)
    edit_tensors(tmp_path / "model", lambda tensors: tensors[f"{DOWN}.weight_scale"].neg_())
    artifact = export(tmp_path / "model", tmp_path / "out", "tensorrt")
    manifest = read_manifest(artifact)
    assert (manifest.precision, manifest.dtype) == ("fp8", "bf16")
    assert verify(artifact, new_tokens=4, context=20).passed


def test_inputs_in_activation_order_as_earlier_versions_wrote_them(tmp_path):
    oracle = write(folder := tmp_path / "model", [group("W4A16_ASYM", group_size=32)])

    def scatter(tensors):
        for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
            weight = oracle.get_parameter(name).data
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
            codes = unpack_from_int32(tensors[f"{name}_packed"], 4, weight.shape)
            tensors |= {f"{name}_packed": pack_to_int32(codes[:, order], 4), f"{name}_g_idx": (order // 32).int()}
            weight.copy_(weight[:, order])

    edit_scheme(folder, lambda _, first: first["weights"].update(actorder="group"))
    with pytest.raises(Error, match="weight_g_idx is missing"):
        open_checkpoint(str(folder))
    edit_tensors(folder, scatter)
    assert exported(oracle, folder, "cpu")[1] == ["int4"] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, first: first.update(format="nvfp4-pack-quantized"), "nvfp4"),
        (lambda scheme, first: (scheme.update(format="marlin-24"), first.pop("format")), "marlin-24"),
        (lambda _, first: first.update(format="dense"), "save_compressed=True"),
        (lambda scheme, _: scheme.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (lambda scheme, _: scheme.update(transform_config={"config_groups": {"R1": {}}}), "`transform_config`"),
        (lambda _, first: first["weights"].update(num_bits=3), "`num_bits` is 3"),
        (lambda _, first: first["weights"].update(type="codebook"), "codebook"),
        (lambda _, first: first["weights"].update(strategy="tensor_group"), "tensor_group"),
        (lambda _, first: first.update(targets=["re:("]), "regular expression"),
    ],
)
def test_what_is_not_understood_is_refused_from_the_config(tmp_path, change, message):
    write(tmp_path, [INT4])
    edit_scheme(tmp_path, change)
    with pytest.raises(Error, match=message):
        read_config(str(tmp_path))


@pytest.mark.parametrize(
    ("case", "settings", "change", "message"),
    [
        ("W4A16", {"group_size": 64}, None, "weight_scale has shape"),
        ("W4A16", {"num_bits": 8}, None, "weight_packed has shape"),
        ("W4A16", {"symmetric": False}, None, "weight_zero_point is missing"),
        ("W8A8", {"num_bits": 4}, None, "more than 4 bits"),
        ("W8A8", {"type": "float"}, None, "weight is torch.int8"),
        ("W8A8, asymmetric", {"symmetric": True}, None, "weight_zero_point is not zero"),
        ("FP8", {}, lambda tensors: tensors.pop(f"{DOWN}.weight_scale"), "weight_scale is missing"),
        ("FP8", {}, lambda tensors: tensors[f"{DOWN}.weight_scale"].div_(0), "NaN or infinity"),
        ("FP8", {}, lambda tensors: tensors.update({f"{DOWN}.weight_global_scale": torch.ones(1)}), "global_scale"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(tmp_path, case, settings, change, message):
    write(tmp_path, **CASES[case])
    edit_scheme(tmp_path, lambda _, first: first["weights"].update(settings))
    if change:
        edit_tensors(tmp_path, change)
    with pytest.raises(Error, match=message):
        open_checkpoint(str(tmp_path))
