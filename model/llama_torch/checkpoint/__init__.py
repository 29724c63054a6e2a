"""Opening a checkpoint: its config, its text setup, and its weights one tensor at a time.

A format is a function from a folder to `StoredTensors`: lazy tensors under the names that transformers gives them.
Checking, merging an adapter and fusing work on that table, whatever format filled it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from llama_ops.quantized import QuantizedWeight
from llama_torch.checkpoint.adapter import Adapter
from llama_torch.checkpoint.architecture import parse_config
from llama_torch.checkpoint.files import holds_model, open_weights
from llama_torch.checkpoint.folder import ADAPTER_CONFIG, CONFIG, PARAMS, Folder, open_folder
from llama_torch.checkpoint.layout import check_weights, fuse, row_orders, settle_head
from llama_torch.checkpoint.lora import merge
from llama_torch.checkpoint.meta import open_consolidated, parse_params
from llama_torch.checkpoint.prequantized import Prequantized, adopt, gather
from llama_torch.checkpoint.prequantized.configs import read_scheme
from llama_torch.checkpoint.prequantized.scheme import Scheme
from llama_torch.checkpoint.scaling import extend
from llama_torch.checkpoint.stored import StoredTensors
from llama_torch.checkpoint.task import classifier_pooling, embedding_pooling, settle_task, with_task
from llama_torch.checkpoint.text import read_text_setup
from llama_torch.config import Config
from llama_torch.decoder import Read
from llama_torch.errors import Error
from llama_torch.text import TextSetup


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    text: TextSetup
    read: Read  # a new tensor in the stored type (fp32 where an adapter changed it); safe to call from any thread
    origin: dict[str, str | None]  # the keywords with which `open_checkpoint` opens this same model from anywhere
    prequantized: Prequantized | None = None  # the codes of matrices that `read` gives in fp32
    files: dict[str, dict[str, Path]] = field(default_factory=dict)  # read from the "checkpoint" and any "adapter"


def open_checkpoint(
    model: str, revision: str | None = None, lora: str | None = None, rope_scaling: str | None = None
) -> Checkpoint:
    """Open a folder or a Hugging Face id, and check every weight's name, shape and type.

    `lora` is an adapter's folder, id or id@revision. `rope_scaling` extends the context, as in "yarn:4".
    """
    with _file_errors():
        folder, adapter = _locate(model, revision, lora)
        config = with_task(extend(_read_config(folder), rope_scaling), folder, adapter)
        embedding = embedding_pooling(config, folder, adapter)  # it may refuse, so before any weight is downloaded
        scheme, prequantized = read_scheme(folder), None
        config, weights = _open_weights(folder, config)
        config, weights = settle_head(config, adopt(config, weights, scheme, str(folder)) if scheme else weights)
        config, weights = settle_task(config, weights, adapter)
        config = check_weights(config, weights, str(folder))
        if scheme:
            config, prequantized = gather(config, weights, scheme)
            prequantized = _with_rows_ordered(prequantized, row_orders(config))
        if adapter:
            config, weights = merge(config, weights, adapter)
            prequantized = prequantized and replace(prequantized, matrices={})  # the codes are the base's
        text = read_text_setup(config, folder, adapter.folder if adapter else None)
        text = replace(text, pooling=embedding or classifier_pooling(config, folder, adapter))
    parameters = fuse(config, weights)

    def read(name: str) -> Tensor:
        with _file_errors():
            return parameters[name].load()

    pinned = adapter.pinned if adapter else None
    origin = {"model": str(folder), "revision": folder.commit, "lora": pinned, "rope_scaling": rope_scaling}
    files = {"checkpoint": dict(folder.used)} | ({"adapter": dict(adapter.folder.used)} if adapter else {})
    return Checkpoint(config, text, read, origin, prequantized, files)


def read_config(model: str, revision: str | None = None, rope_scaling: str | None = None) -> Config:
    """What the config alone says; of an adapter, its base's. No weights are read or downloaded."""
    with _file_errors():
        folder, adapter = _locate(model, revision, None)
        return with_task(extend(_read_config(folder), rope_scaling), folder, adapter)


def read_quantization(model: str, revision: str | None = None) -> Scheme | None:
    """How the config says that the weights are quantized. An adapter's are not: merging dequantizes its base."""
    with _file_errors():
        folder, adapter = _locate(model, revision, None)
        return None if adapter else read_scheme(folder)


def _locate(model: str, revision: str | None, lora: str | None) -> tuple[Folder, Adapter | None]:
    folder = open_folder(str(model), revision)
    adapts = folder.find(ADAPTER_CONFIG)
    whole = adapts and not folder.repository and holds_model(folder)
    if adapts and not (whole and lora):
        if lora:
            raise Error(f"{folder} is an adapter itself, and only one can be merged. Give a base model as MODEL.")
        if whole:
            raise Error(
                f"{folder} holds both a whole model and an adapter, which may be merged into it already. "
                f"To merge it, add --lora {folder}. To leave it out, move {ADAPTER_CONFIG} away."
            )
        adapter = Adapter.open(folder)
        return adapter.base(), adapter
    return folder, None if lora is None else Adapter.named(str(lora))


def _read_config(folder: Folder) -> Config:
    if folder.find(CONFIG):
        read_scheme(folder)  # refuses one that cannot be read, before any weight is downloaded
        return parse_config(folder.fields(CONFIG))
    if folder.find(PARAMS):
        return parse_params(folder.fields(PARAMS))
    inner = next(
        (path.parent for name in (CONFIG, PARAMS, ADAPTER_CONFIG) for path in folder.path.glob(f"*/{name}")), None
    )
    cure = f"Did you mean {inner}?" if inner else "Name a checkpoint in Hugging Face's format or Meta's."
    raise Error(f"{folder} is not a checkpoint: it has no {CONFIG} or {PARAMS}. {cure}")


def _open_weights(folder: Folder, config: Config) -> tuple[Config, StoredTensors]:
    if folder.find(CONFIG):
        return config, open_weights(folder, folder.fields(CONFIG))
    return open_consolidated(folder, folder.fields(PARAMS), config)


def _with_rows_ordered(source: Prequantized, orders: dict[str, Tensor]) -> Prequantized:
    def ordered(name: str) -> QuantizedWeight | None:
        weight = source.matrices[name]()
        return weight.rows(orders[name]) if weight and name in orders else weight

    return replace(source, matrices={name: partial(ordered, name) for name in source.matrices})


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise Error(f"The checkpoint cannot be read ({cause}). Check the path and its permissions.") from None
