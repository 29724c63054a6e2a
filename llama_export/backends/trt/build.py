"""Building an engine from an artifact's lowered graph."""

import math
import warnings
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from llama_export.artifact.engine_form import SLICES, EngineForm
from llama_export.artifact.manifest import ENGINE, Manifest
from llama_export.backends.binder import ALIGNMENT, slot_bytes
from llama_export.backends.cuda import driver
from llama_export.backends.trt import library
from llama_export.backends.trt.callbacks import build_to_file
from llama_export.backends.trt.engine import inspected
from llama_export.backends.trt.gpus import BuildPlan, dotted, local_gpu, plan_build
from llama_export.backends.trt.kernels import KERNEL
from llama_export.backends.trt.network import parsed
from llama_export.backends.trt.plan import read_plan, warn_of_waste
from llama_export.backends.trt.profiles import profile_shapes
from llama_export.progress import log
from llama_export.sizing import weights_read
from llama_export.user_cache import cache_path, remember
from llama_torch.errors import Error

_NO_FUSED_KERNEL = "not supported by a dedicated kernel"


def has_gpu() -> bool:
    return local_gpu() is not None


def check_buildable(manifest: Manifest, gpus: Sequence[str], device: int = 0) -> None:
    """Refuse, before any long work, an engine that cannot be built or that this machine's GPU could not load."""
    library.load(plan_build(manifest, gpus, device).library)
    slot = slot_bytes(manifest.rank(0).config, manifest.max_context, manifest.dtype)
    if manifest.max_batch > 1 and slot % ALIGNMENT:
        multiple = ALIGNMENT // math.gcd(ALIGNMENT, slot // manifest.max_context)
        raise Error(
            f"TensorRT needs each sequence's cache to start at a multiple of {ALIGNMENT} bytes. "
            f"With --max-batch above 1, export with a --max-context that is a multiple of {multiple}."
        )


def build_engine(
    folder: Path, manifest: Manifest, gpus: Sequence[str], device: int = 0, cache_access: str | None = None
) -> dict[str, Any]:
    """Write model.engine into `folder`, or one for each rank in turn, and return the manifest's `engine` record.

    `cache_access` is that of the folder's graph, if it was not lowered with the best one.
    """
    plan = plan_build(manifest, gpus, device)
    trt = library.load(plan.library)
    capabilities = [dotted(capability) for capability in plan.capabilities]
    log.info("Building the engine with %s %s for SM %s", plan.library, trt.__version__, ", ".join(capabilities))
    if plan.local and plan.local.capability not in plan.capabilities:
        log.warning("As --gpu asks, this engine is not for this machine's %s", plan.local.name)
    records = []
    for rank, (place, own) in enumerate(manifest.shares(folder)):
        if manifest.tensor_parallel > 1:
            log.info("  rank %d of 0 to %d", rank, manifest.tensor_parallel - 1)
        records.append(_build_one(trt, place, own, plan, cache_access))
    if any(record | {"plan": None} != records[0] | {"plan": None} for record in records):
        raise Error("TensorRT built the ranks' engines in different forms, which cannot run together. Build again.")
    return {"library": plan.library, "version": trt.__version__, "gpus": capabilities, **records[0]}


def _build_one(trt: Any, folder: Path, manifest: Manifest, plan: BuildPlan, cache_access: str | None) -> dict[str, Any]:
    config, context = manifest.config, manifest.max_context
    access = SLICES if manifest.plugins else cache_access  # the plugin reads the rows in use, under any profile
    form = EngineForm.of(config, manifest.dtype, context, manifest.max_batch, access)
    failure, lines = _build(trt, folder, manifest, plan, form)
    if failure and _NO_FUSED_KERNEL in failure:
        log.warning("TensorRT has no fused attention for this model on this GPU; building again without it")
        form = form.unfused(config, context)
        failure, lines = _build(trt, folder, manifest, plan, form)
    if failure:
        instead = "--target cuda runs on a GPU" if config.ranks == 1 else "--target onnx runs with --backend torch,"
        raise Error(f"TensorRT could not build the engine: {failure}. {instead} without one.")
    kernel_plan = read_plan(lines, manifest, form, sum(weights_read(folder, config).values()))
    warn_of_waste(kernel_plan, manifest.dtype, form)
    aligned = slot_bytes(config, context, manifest.dtype) % ALIGNMENT == 0
    return {
        "attention": "fused where possible" if form.decomposable else "fused",
        "max_chunk": form.max_chunk,
        "max_batch": form.max_batch if aligned else 1,
        "cache_access": form.cache_access,
        "plan": kernel_plan,
    }


def _build(
    trt: Any, folder: Path, manifest: Manifest, plan: BuildPlan, form: EngineForm
) -> tuple[str | None, list[str]]:
    """Return TensorRT's complaint if it fails, and what it said of the engine."""
    from polygraphy.backend.trt import CreateConfig, Profile

    lines: list[str] = []
    logger, profiles = library.recorder(trt, lines), []
    for bounds in profile_shapes(manifest, form):
        profiles.append(profile := Profile())
        for name in bounds[0]:
            profile.add(name, *(shapes[name] for shapes in bounds))
    # Only the data-centre library times kernels, and it does so on the GPU that is current.
    gpu = plan.local if plan.library == library.DATA_CENTRE else None
    timings = cache_path("timings", gpu.name, trt.__version__) if gpu else None
    with (
        closing(driver.Device(gpu)) if gpu else nullcontext() as device,
        parsed(trt, logger, folder, manifest, form.decomposable) as (builder, network),
    ):
        known = str(timings) if timings and timings.exists() else None
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # tensorrt-rtx, of timing caches
            config = CreateConfig(profiles=profiles, load_timing_cache=known)(builder, network)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # it then lists each kernel's tensors
        library.forget_errors()  # about a damaged timing cache, which is only passed over
        if plan.library == library.RTX:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a CUDA graph cannot hold a step
            config.num_compute_capabilities = len(plan.capabilities)
            for index, (major, minor) in enumerate(plan.capabilities):
                config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{major}{minor}"), index)
        if not build_to_file(trt, builder, network, config, folder / ENGINE, device):
            return library.complaint(), lines
        if timings:
            remember(timings, memoryview(config.get_timing_cache().serialize()))
    if gpu and not any(map(KERNEL.match, lines)):
        lines += inspected(trt, logger, folder, gpu)
    return None, lines
