import torch
from common import CASES, OUTPUT, SOURCE, TOKENS, save_expected
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
RECIPES = {
    "W4A16": (GPTQModifier, {}),
    "W4A16_ASYM": (GPTQModifier, {}),
    "W8A16": (QuantizationModifier, {}),
    "W8A8": (GPTQModifier, {}),
    "FP8": (QuantizationModifier, {"kv_cache_scheme": CACHE}),
    "FP8_DYNAMIC": (QuantizationModifier, {}),
    "FP8_BLOCK": (QuantizationModifier, {}),
    "NVFP4A16": (QuantizationModifier, {}),
}

for case in CASES:
    modifier, options = RECIPES[case]
    model = AutoModelForCausalLM.from_pretrained(SOURCE)
    samples = Dataset.from_dict({"input_ids": TOKENS.tolist(), "attention_mask": torch.ones_like(TOKENS).tolist()})
    recipe = modifier(targets="Linear", scheme=case, ignore=["lm_head"], **options)
    oneshot(model=model, recipe=recipe, dataset=samples, num_calibration_samples=len(samples))
    model.save_pretrained(OUTPUT / case, save_compressed=True)
    dequantized = CompressedTensorsConfig(dequantize=True)
    loaded = AutoModelForCausalLM.from_pretrained(OUTPUT / case, dtype=torch.float32, quantization_config=dequantized)
    save_expected(case, loaded.state_dict())
