"""Each script here takes a checkpoint, a folder and the names of cases. For each it writes a quantized checkpoint.

Beside that goes CASE.safetensors, with what the library itself takes the weights to be.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

SOURCE, OUTPUT, CASES = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
TOKENS = torch.randint(3, 256, (16, 64), generator=torch.Generator().manual_seed(0))


def save_expected(case, weights):
    copies = {name: weight.detach().float().clone().contiguous() for name, weight in weights.items()}
    save_file(copies, OUTPUT / f"{case}.safetensors")
