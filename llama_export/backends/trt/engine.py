"""Loading an engine, with a plain reason when it is not for this machine."""

import mmap
from contextlib import closing
from pathlib import Path
from typing import Any

from llama_export.artifact import contract
from llama_export.artifact.manifest import ENGINE, Manifest, artifact_folder
from llama_export.backends.cuda import driver
from llama_export.backends.cuda.driver import Gpu
from llama_export.backends.cuda.driver_version import why_too_old
from llama_export.backends.trt import library
from llama_export.backends.trt.gpus import dotted
from llama_export.targets import TENSORRT
from llama_torch.errors import Error


def _rebuild(folder: Path) -> str:
    return f"Rebuild it here with `llama-export build {artifact_folder(folder)}`."


def mismatch(folder: Path, manifest: Manifest, gpu: Gpu) -> str | None:
    """Why the engine, going by its record, will not load with this machine's library and GPU."""
    if not manifest.engine or manifest.engine["library"] not in library.INSTALL:  # that name is about to be imported
        return f"A downloaded artifact runs only an engine that was built here. {_rebuild(folder)}"
    name, version, gpus = (manifest.engine[key] for key in ("library", "version", "gpus"))
    if dotted(gpu.capability) not in gpus:
        return (
            f"The engine is for compute capability {', '.join(gpus)}, and the {gpu.name} has "
            f"{dotted(gpu.capability)}. {_rebuild(folder)}"
        )
    if reason := why_too_old(gpu, TENSORRT):
        return reason
    if not library.installed(name):
        return (
            f"The engine was built with {name}, which is not installed. "
            f"Run `{library.INSTALL[name]}`, or `llama-export build {artifact_folder(folder)}`."
        )
    if (present := library.load(name).__version__) != version:
        return f"The engine was built with {name} {version}, and {present} is installed. {_rebuild(folder)}"
    return None


def _mapped(runtime: Any, folder: Path) -> Any:
    """The file is mapped, not read, so loading needs no RAM of its size."""
    with (folder / ENGINE).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plan:
        return runtime.deserialize_cuda_engine(plan)


def inspected(trt: Any, logger: Any, folder: Path, gpu: Gpu) -> list[str]:
    """A line for each kernel, from the loaded engine, for a library whose builder lists none. Empty if it fails."""
    with closing(driver.Device(gpu)):
        runtime = trt.Runtime(logger)
        if (engine := _mapped(runtime, folder)) is None:
            library.forget_errors()
            return []
        return engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.ONELINE).split("\n")


def deserialize(runtime: Any, folder: Path, manifest: Manifest, gpu: Gpu) -> Any:
    if (engine := _mapped(runtime, folder)) is None:
        complaint = library.complaint()
        cure = _rebuild(folder)
        if "driver version is insufficient" in complaint:
            cure = f"The NVIDIA driver serves CUDA {gpu.cuda_version // 1000}; update it to release 580 or later."
        elif "out of memory" in complaint.lower() or "OutOfMemory" in complaint:
            cure = "Free some GPU memory, or export with --quantize or a larger --tensor-parallel."
        raise Error(f"TensorRT cannot load {folder / ENGINE} on the {gpu.name}: {complaint}. {cure}")

    ports = *contract.inputs(manifest.config), *contract.outputs(manifest.config, manifest.hidden_output)
    expected = {port.name for port in ports}.union(*contract.cache_names(manifest.config))
    if {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)} != expected:
        raise Error(f"{folder / ENGINE} is another model's engine: its inputs and outputs differ. {_rebuild(folder)}")
    return engine
