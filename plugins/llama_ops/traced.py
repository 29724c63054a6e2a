"""The operators as `torch.library` custom ops, which `torch.onnx` keeps whole as nodes of our own domain."""

import inspect
from collections.abc import Callable
from typing import Any

import onnxscript
import torch
from onnx.defs import OpSchema
from torch import Tensor

from llama_ops.catalog import OP_TYPES
from llama_ops.definitions import DOMAIN, DOMAIN_VERSION
from llama_ops.reference import Ops

TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}  # for torch.onnx.export's custom_translation_table

_ATTRIBUTE_TYPES = {int: OpSchema.AttrType.INT, float: OpSchema.AttrType.FLOAT, str: OpSchema.AttrType.STRING}
_ANY_TENSOR = ["tensor(float)", "tensor(float16)", "tensor(bfloat16)", "tensor(int64)"]
_reference = Ops()


def _schema(op_type: str, function: Callable[..., Any], outputs: int) -> OpSchema:
    """The ONNX schema that a signature implies: tensors are inputs, and numbers and strings attributes."""
    parameters = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
    inputs = [name for name, kind in parameters.items() if kind not in _ATTRIBUTE_TYPES]
    results = [f"output_{index}" for index in range(outputs)]
    option = OpSchema.FormalParameterOption
    return OpSchema(
        op_type,
        DOMAIN,
        DOMAIN_VERSION,
        inputs=[
            OpSchema.FormalParameter(
                name, f"T_{name}", param_option=option.Single if parameters[name] is Tensor else option.Optional
            )
            for name in inputs
        ],
        outputs=[OpSchema.FormalParameter(name, f"T_{name}") for name in results],
        type_constraints=[(f"T_{name}", _ANY_TENSOR, "") for name in inputs + results],
        attributes=[
            OpSchema.Attribute(name, _ATTRIBUTE_TYPES[kind]) for name, kind in parameters.items() if name not in inputs
        ],
    )


def _register(method: Callable[..., Any], shapes: Callable[..., Any], body: Callable[..., Any] | None = None) -> Any:
    """Make a reference method a custom op. `shapes` gives its outputs without values, for tracing."""
    op_type = OP_TYPES[method.__name__]
    schema = torch.library.infer_schema(method, mutates_args=())
    custom = torch.library.custom_op(f"{DOMAIN}::{method.__name__}", body or method, mutates_args=(), schema=schema)
    custom.register_fake(shapes)
    overload = getattr(getattr(torch.ops, DOMAIN), method.__name__).default
    opset = onnxscript.values.Opset(DOMAIN, DOMAIN_VERSION)
    node = onnxscript.values.Op(opset, op_type, _schema(op_type, method, len(overload._schema.returns)))
    names = list(inspect.signature(method).parameters)  # by keyword: a schema keeps its attributes in no order
    TRANSLATIONS[overload] = lambda *arguments: node(**dict(zip(names, arguments, strict=True)))
    return staticmethod(overload)


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


class TracedOps(Ops):
    embedding = _register(_reference.embedding, lambda ids, table: table.new_empty(*ids.shape, table.shape[1]))
    linear = _register(_reference.linear, lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.shape[0]))
    rms_norm = _register(_reference.rms_norm, _like_first)
    rope = _register(_reference.rope, _like_first)
    scale = _register(_reference.scale, _like_first)
    swiglu = _register(_reference.swiglu, lambda x, _: x.new_empty(*x.shape[:-1], x.shape[-1] // 2))
    all_reduce = _register(_reference.all_reduce, _like_first, lambda x, ranks: _reference.all_reduce(x.clone(), ranks))
    all_gather = _register(_reference.all_gather, lambda x, _, size: x.new_empty(*x.shape[:-1], size))
    # A graph has no side effects, so this op returns new caches. The runtime binds each to its input's address.
    cached_attention = _register(
        _reference.cached_attention,
        lambda q, k, v, k_cache, v_cache, *_: (_like_first(q), _like_first(k_cache), _like_first(v_cache)),
        lambda q, k, v, k_cache, v_cache, *rest: _reference.cached_attention(
            q, k, v, k_cache.clone(), v_cache.clone(), *rest
        ),
    )
