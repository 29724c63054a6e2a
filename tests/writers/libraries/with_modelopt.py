import copy

import modelopt.torch.quantization as mtq
from common import CASES, OUTPUT, SOURCE, TOKENS, save_expected
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM

for case in CASES:
    model = AutoModelForCausalLM.from_pretrained(SOURCE).requires_grad_(False)
    config = copy.deepcopy(getattr(mtq, f"{case}_CFG"))
    config = mtq.update_quant_cfg_with_kv_cache_quant(config, mtq.FP8_KV_CFG["quant_cfg"])
    mtq.quantize(model, config, lambda model: model(TOKENS))
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            weights[f"{name}.weight"] = module.weight_quantizer(module.weight.float())
    save_expected(case, weights)
    export_hf_checkpoint(model, export_dir=OUTPUT / case)
