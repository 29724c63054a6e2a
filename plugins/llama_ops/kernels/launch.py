"""Launching kernels so that, from SM 9.0 on, each starts while the one before it is still running.

A kernel may read weights at once. It calls `await_inputs` before it reads anything else, or writes at all.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def capability() -> int:
    """Of the current GPU, such as 90; 0 in the interpreter."""
    return 0 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    overlap = capability() >= 90
    kernel[grid](*arguments, **constants, OVERLAP=overlap, launch_pdl=overlap, enable_fp_fusion=True)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
