"""Quantizing a checkpoint one part at a time."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from llama_export.progress import log
from llama_export.quantize.calibration import SAMPLE, EightBits, FourBits, Nearest
from llama_export.quantize.fingerprint import fingerprint
from llama_export.quantize.held_out_error import HeldOutError
from llama_export.quantize.plan import UNCALIBRATED, Plan
from llama_export.quantize.prequantized import carried, carried_format, check_carriable
from llama_export.quantize.quick_block import QuickBlock
from llama_export.quantize.smoothing import divisors
from llama_export.quantize.texts import calibration_text, held_out_tokens
from llama_export.quantize.trial import run
from llama_ops.quantized import Weight
from llama_torch.checkpoint import Checkpoint, open_checkpoint
from llama_torch.config import GENERATE
from llama_torch.decoder import Block, Embedding, Head, Read
from llama_torch.errors import Error
from llama_torch.streamed import Part, holding, read_parts

_HEAD = "logits.weight"
_TOKENS = {"int8": (1024, 4096), "int4": (8192, 65536)}  # the most that are used of the built-in text, and of a user's
_RUINED = {"int8": 0.25, "fp8": 0.25, "int4": 1.0}  # KL divergence, in nats: several times what a sound export costs
_FAINT = 0.01  # an adapter that is lost at less KL than this did too little to tell
# The same two as relative errors, for a model that embeds or classifies.
_RUINED_OUTPUTS, _FAINT_OUTPUTS = {"int8": 0.25, "fp8": 0.35, "int4": 0.7}, 0.1


def _base_reader(checkpoint: Checkpoint) -> Read | None:
    """Of the model that an adapter was merged into, if there is one that opens by itself."""
    origin = checkpoint.origin
    if origin.get("lora"):
        with suppress(Error):
            return open_checkpoint(str(origin["model"]), origin["revision"]).read
    return None


class Quantizer:
    """Call `quantize` on each part, in the order that the decoder runs them. The last refuses a ruined model."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, calibration: str | None) -> None:
        """Refuses bad options and unreadable text. The long work starts with the first part."""
        self._checkpoint, self._plan, self._imported = checkpoint, plan, checkpoint.prequantized
        self._device = torch.device("cuda" if torch.cuda.is_available() and not self._imported else "cpu")
        self._calibrated, self._tokens = False, None
        if self._imported:
            check_carriable(self._imported, plan, calibration)
        elif plan.target.calibrates(plan.format):
            self._calibrated = calibration != UNCALIBRATED
            file = calibration if self._calibrated else None
            tokens, self._emphasis = calibration_text(checkpoint, file, *_TOKENS[self.format])
            self._tokens = (tokens if self._calibrated else tokens[SAMPLE]).to(self._device)
        self._round_block: Callable[[Block, dict[str, Tensor]], dict[str, Weight]] | None = None
        self._error = HeldOutError(held_out_tokens(checkpoint).to(self._device), checkpoint.config.task)
        self._read_base = _base_reader(checkpoint)
        self.fingerprints: dict[str, Tensor] = {}  # of the checkpoint's weights
        self._expanded: list[str] = []  # imported matrices that the target cannot hold as codes

    @property
    def format(self) -> str:
        return carried_format(self._imported, self._plan) if self._imported else str(self._plan.format)

    def quantize(self, part: Part, weights: dict[str, Tensor]) -> dict[str, Weight]:
        try:
            return {name: held.cpu() for name, held in self._quantize(part, weights).items()}
        except torch.OutOfMemoryError:
            raise Error(
                "The GPU has too little free memory to quantize a layer. Free some, or use the CPU: "
                "export with CUDA_VISIBLE_DEVICES= set to nothing, and name the --target."
            ) from None

    def report(self) -> dict[str, Any]:
        """Log the error on held-out text, and return the manifest's `quantization` record."""
        measures = self._error.measures
        if self._expanded:
            log.warning(
                f"{self._expanded[0]} and {len(self._expanded) - 1} more are stored dequantized, so larger and slower: "
                "no kernel takes their groups as they are."
            )
        if "error" in measures:
            figures = f"relative error {measures['error']:.1%}"
        else:
            figures = f"KL divergence {measures['kl']:.2g}, top-1 agreement {measures['top1']:.1%}"
        log.info(f"Against the checkpoint, on {measures['tokens']:,} tokens not used to calibrate: {figures}")
        if self._imported:
            source = {"imported": self._imported.method, "exact": not self._plan.format}
            return {"format": self.format, **source, **measures}
        return {"format": self.format, "calibrated": self._calibrated, **measures}

    def _quantize(self, part: Part, source: dict[str, Tensor]) -> dict[str, Weight]:
        module = part.module
        holds_head = isinstance(module, Head) or (isinstance(module, Embedding) and self._checkpoint.config.tied_head)
        small_head = holds_head and self._checkpoint.config.task != GENERATE  # rounding it would save nothing
        smoothing = self._head_divisors if holds_head and not small_head else None
        original = self._on_device(part, source)
        self.fingerprints |= {part.stored_names[name]: fingerprint(each) for name, each in original.items()}
        weights: dict[str, Weight]
        if small_head:
            weights = dict(original)
        elif self._imported:
            weights = {name: self._carry(part.stored_names[name], each) for name, each in original.items()}
        elif isinstance(module, Block) and self._round_block:
            weights = self._round_block(
                module, {name: each.to(torch.float32, copy=True) for name, each in original.items()}
            )
        else:
            weights = {name: self._plan.in_8_bits(each, smoothing) for name, each in original.items()}
        if isinstance(module, Embedding) and self._tokens is not None:
            plan, states = self._plan, run(module, original, self._tokens)
            method = FourBits if plan.format == "int4" else EightBits
            self._round_block = method(plan, states, self._emphasis) if self._calibrated else Nearest(plan, states)
        self._error.advance(module, original, weights, self._base_weights(part, original))
        if isinstance(module, Head):
            self._refuse_if_ruined()
        return weights

    def _base_weights(self, part: Part, original: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """The part without the adapter. The two ends keep it: they take 8 bits, and it may have changed their size."""
        if not self._read_base:
            return None
        if not isinstance(part.module, Block):
            return original
        return {name: self._read_base(stored).to(self._device) for name, stored in part.stored_names.items()}

    def _refuse_if_ruined(self) -> None:
        if self._checkpoint.config.task == GENERATE:
            measure, cost, from_base = "KL divergence", self._error.measures["kl"], self._error.kl_from_base
            most, faint = _RUINED[self.format], _FAINT
        else:
            measure, cost, from_base = "relative error", self._error.measures["error"], self._error.error_from_base
            most, faint = _RUINED_OUTPUTS[self.format], _FAINT_OUTPUTS
        cure = "Use --quantize int8." if self.format == "int4" and not self._imported else "Leave --quantize out."
        if self._tokens is not None and not self._calibrated:
            cure = f"Leave --calibration out. If that is not enough: {cure}"
        if not cost <= most:
            raise Error(
                f"Rounding to {self.format} ruins this model, so nothing was written: its {measure} from the "
                f"checkpoint is {cost:.2g}, and the limit is {most:g}. {cure}"
            )
        if from_base is not None and cost > max(faint, 2 * from_base):
            raise Error(
                f"Rounding to {self.format} wipes out the adapter, so nothing was written: the result's {measure} "
                f"is {cost:.2g} from the model with the adapter, and only {from_base:.2g} from its base. {cure}"
            )

    def _carry(self, name: str, values: Tensor) -> Weight:
        assert self._imported
        if name not in self._imported.matrices:
            return self._plan.in_8_bits(values) if self._plan.format else values
        if weight := carried(self._imported.matrices[name](), self._plan):
            return weight
        self._expanded.append(name)
        return values

    def _on_device(self, part: Part, source: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = {name: weight.to(self._device) for name, weight in source.items()}
        if not all(bound.isfinite() for weight in weights.values() for bound in weight.aminmax()):
            raise Error(f"The checkpoint holds NaN or infinity in {part.name}. Save or download it again.")
        return weights

    @cached_property
    def _head_divisors(self) -> Tensor | None:
        """What evens out the head's inputs, where they are rounded. A tied table needs it first, hence a pass ahead."""
        if self._tokens is None or not self._plan.input_bits:
            return None
        states = self._tokens[SAMPLE]
        for part, source in read_parts(self._checkpoint.config, self._checkpoint.read):
            weights = self._on_device(part, source)
            if isinstance(module := part.module, Block):
                states = QuickBlock(module, weights)(states)
            elif isinstance(module, Head):
                with holding(module, weights):
                    states = module.norm(states)
            else:
                states = run(module, weights, states)
        return divisors(weights[_HEAD], states.square().mean((0, 1)), bits=8)
