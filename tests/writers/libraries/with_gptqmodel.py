import os
import sys
from unittest.mock import MagicMock

import torch
from common import CASES, OUTPUT, SOURCE, TOKENS, save_expected
from safetensors.torch import load_file

os.environ |= {"TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_DISABLE_PACK_EXT": "1"}  # compiling takes longer than the work
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # on two cores it would choose one, and then fail for want of two
# GPTQModel imports torchvision for a vision model, without requiring it.
sys.modules["gptqmodel.models.definitions.internvl_chat"] = MagicMock()
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig  # noqa: E402
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm  # noqa: E402

SETTINGS = {
    "gptq": {"bits": 4, "group_size": 32, "desc_act": False},
    "act-order": {"bits": 4, "group_size": 64, "desc_act": True, "sym": False},
    "v2": {"bits": 4, "group_size": 128, "sym": False, "format": "gptq_v2"},
    "bytes": {"bits": 8, "group_size": -1, "act_group_aware": False},
    "awq": {"bits": 4, "group_size": 64, "sym": False, "quant_method": "awq", "format": "gemm"},
}

for case in CASES:
    backend = BACKEND.AWQ_TORCH if case == "awq" else BACKEND.GPTQ_TORCH
    model = GPTQModel.load(SOURCE, QuantizeConfig(**SETTINGS[case], device="cpu", offload_to_disk=False))
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in TOKENS], backend=backend)
    model.save(str(OUTPUT / case))
    loaded = GPTQModel.load(str(OUTPUT / case), device="cpu", backend=backend).model
    weights, saved = loaded.state_dict(), load_file(OUTPUT / case / "model.safetensors")
    for name, module in loaded.named_modules():
        if name.endswith("_proj"):
            module.scales = saved[f"{name}.scales"].float()  # loading on a CPU rounds them to bf16
            if case == "awq":
                weight = dequantize_gemm(module.qweight, module.qzeros, module.scales, module.bits, module.group_size)
            else:
                weight = module.dequantize_weight()
            weights[f"{name}.weight"] = weight.T
    save_expected(case, weights)
