"""Choosing the library that builds an engine, and the GPUs that it is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llama_export.artifact.manifest import Manifest
from llama_export.backends.cuda import driver
from llama_export.backends.cuda.driver import Capability, Gpu, NoGpu
from llama_export.backends.trt.library import DATA_CENTRE, INSTALL, RTX, installed
from llama_export.cards import known_card, lacks
from llama_torch.errors import Error

RTX_CAPABILITIES = ((7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1))
_PORTABLE = RTX_CAPABILITIES[1:]  # adding 7.5 to a list slows the engine on the others


@dataclass(frozen=True)
class BuildPlan:
    """The library that builds an engine, and the GPUs that can load it."""

    library: str
    capabilities: tuple[Capability, ...]
    local: Gpu | None  # this machine's GPU


def dotted(capability: Capability) -> str:
    return "{}.{}".format(*capability)


def local_gpu(device: int = 0) -> Gpu | None:
    try:
        return driver.find_gpu(device)
    except NoGpu as reason:
        if device:
            raise Error(f"Cannot build on GPU {device}: {reason}. Leave --device out.") from None
        return None


def plan_build(manifest: Manifest, gpus: Sequence[str], device: int = 0) -> BuildPlan:
    """Without `gpus`, the engine is one that this machine's GPU, if it has one, can load."""
    local = local_gpu(device)
    library = DATA_CENTRE if local and not gpus and installed(DATA_CENTRE) else RTX
    if gpus:
        capabilities = sorted({_parse(gpu) for gpu in gpus})
    elif local and (library == DATA_CENTRE or local.capability not in _PORTABLE or _lacks(manifest, local.capability)):
        capabilities = [local.capability]
    else:
        capabilities = [capability for capability in _PORTABLE if not _lacks(manifest, capability)]

    on_its_gpu = f"On the machine with the GPU, run `{INSTALL[DATA_CENTRE]}` and build there, without --gpu."
    if library == RTX and manifest.plugins:
        raise Error(f"--plugins needs the tensorrt library and a GPU to build on. {on_its_gpu}")
    for capability in capabilities:
        subject = f"compute capability {dotted(capability)}"
        if local and not gpus:
            subject = f"this machine's {local.name} ({subject})"
        if lack := _lacks(manifest, capability):
            raise Error(f"Cannot build for {subject}: {lack}.")
        if library == RTX and capability not in RTX_CAPABILITIES:
            known = ", ".join(map(dotted, RTX_CAPABILITIES))
            raise Error(f"tensorrt-rtx builds for {known}, and not for {subject}. {on_its_gpu}")
    return BuildPlan(library, tuple(capabilities), local)


def _parse(text: str) -> Capability:
    if card := known_card(text):
        return card.capability
    if not (match := re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d)", text.strip().lower())):
        raise Error(
            f"--gpu takes a compute capability such as 8.9, or a common card's name such as L4, not {text!r}. "
            "`nvidia-smi --query-gpu=compute_cap --format=csv` prints a GPU's."
        )
    return int(match[1]), int(match[2])


def _lacks(manifest: Manifest, capability: Capability) -> str | None:
    return lacks(capability, manifest.dtype, manifest.quantized, manifest.tensor_parallel)
