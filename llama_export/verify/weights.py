"""Whether the stored weights are the ones that export wrote. No prompt reaches them all, so they are read."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from llama_export.artifact.checksums import checksums
from llama_export.artifact.manifest import Manifest
from llama_export.artifact.probe import Probe
from llama_export.artifact.weights import weight_reader
from llama_export.graph.trace import ROPE_TABLES
from llama_export.quantize.fingerprint import fingerprint
from llama_export.verify import thresholds
from llama_export.verify.layers import relative_distance
from llama_export.verify.reference import Eager
from llama_export.verify.results import Fault, WeightCheck
from llama_ops.quantized import dense
from llama_torch.decoder import stored_name
from llama_torch.rope import rope_tables
from llama_torch.sharding import share
from llama_torch.streamed import parts, stream_forward

_FINGERPRINT_ERROR = 1e-4
_WHICH_WEIGHTS = ("tied_head", "qkv_bias", "out_bias", "mlp_bias", "qk_norm")
_ARITHMETIC = (
    *("norm_eps", "activation", "rope", "windows", "unrotated_layers"),
    *("embedding_scale", "attention_scale", "residual_scale", "logit_scale"),
)


def check_weights(folder: Path, manifest: Manifest, probe: Probe, stored: Eager, original: Eager | None) -> WeightCheck:
    if original and (faults := list(_other_settings(manifest, original, _WHICH_WEIGHTS))):
        return WeightCheck("checkpoint", faults)
    if manifest.quantization:
        faults = list(_against_checksums(folder, manifest, probe)) or list(_against_probe(probe, stored))
        faults += _against_sources(manifest, probe, original) if original else ()
    else:
        faults = list(_against_checkpoint(folder, manifest, original) if original else _against_probe(probe, stored))
    faults += _other_settings(manifest, original, _ARITHMETIC) if original else ()
    return WeightCheck("checkpoint" if original else "probe", faults)


def _other_settings(manifest: Manifest, original: Eager, names: tuple[str, ...]) -> Iterator[Fault]:
    """What a small change in one of these does to the logits, quantization would hide."""
    ours, theirs = asdict(manifest.config), asdict(original.config)
    for name in names:
        if ours[name] != theirs[name]:
            layer = "head" if name == "tied_head" else "layers.0"
            yield Fault(layer, None, f"the model's {name} is {ours[name]}, and the checkpoint's {theirs[name]}")


def _layers_by_weight(manifest: Manifest) -> dict[str, str]:
    layers: dict[str, str] = {}
    for part in parts(manifest.config):
        for name in part.stored_names.values():
            layers.setdefault(name, part.name)
    return layers


def _against_sources(manifest: Manifest, probe: Probe, original: Eager) -> Iterator[Fault]:
    for (name, layer), then in zip(_layers_by_weight(manifest).items(), torch.tensor(probe.sources), strict=True):
        if not (fingerprint(original.read(name)) - then).norm() <= _FINGERPRINT_ERROR * then.norm():
            yield Fault(layer, None, f"{name} was quantized from other values than this checkpoint's")


def _against_checksums(folder: Path, manifest: Manifest, probe: Probe) -> Iterator[Fault]:
    layers = dict.fromkeys(ROPE_TABLES, "layers.0") | _layers_by_weight(manifest.rank(0))
    places = zip(_rank_labels(manifest), manifest.shares(folder), strict=True)
    sums = [(rank, *each) for rank, (place, _) in places for each in checksums(place).items()]
    for (rank, name, value), then in zip(sums, probe.checksums, strict=True):
        if value != then:
            weight = name if name in layers else name.rpartition(".")[0]  # or one of its parts, such as its codes
            yield Fault(layers[weight], None, f"{name} has changed since export", rank)


def _rank_labels(manifest: Manifest) -> list[int | None]:
    return [*range(manifest.tensor_parallel)] if manifest.tensor_parallel > 1 else [None]


def _against_checkpoint(folder: Path, manifest: Manifest, original: Eager) -> Iterator[Fault]:
    config, readers = manifest.config, [weight_reader(*each) for each in manifest.shares(folder)]
    tables = dict(zip(ROPE_TABLES, rope_tables(original.config, manifest.max_context), strict=True))
    for name, layer in (dict.fromkeys(tables, "layers.0") | _layers_by_weight(manifest.rank(0))).items():
        source = tables[name] if name in tables else original.read(stored_name(config, name))
        for rank, read in zip(_rank_labels(manifest), readers, strict=True):
            right = source if rank is None else share(config, len(readers), rank, name, source)
            yield from _differences(layer, name, dense(read(name)), dense(right), rank)


def _differences(layer: str, name: str, held: Tensor, source: Tensor, rank: int | None) -> Iterator[Fault]:
    right = source.to(held.dtype)
    if torch.equal(held, right):
        return
    # A merged adapter or a cosine may round the other way on another machine.
    wrong = ~torch.isclose(held, right, rtol=2 * torch.finfo(held.dtype).eps, atol=1e-6)
    if count := int(wrong.sum()):
        first = [int(index) for index in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)]
        yield Fault(layer, None, f"{name} differs from the checkpoint in {count:,} value(s), first at {first}", rank)


def _against_probe(probe: Probe, stored: Eager) -> Iterator[Fault]:
    """Export ran the probe on these same weights, so the first part whose output has moved holds the damage."""
    limit = thresholds.OP_ERROR["fp32"]
    outputs = stream_forward(stored.config, stored.read, torch.tensor(probe.token_ids))
    for (name, x), then in zip(outputs, [*probe.states, probe.logits], strict=True):
        now = x if name == "head" else x[:, -1]
        if not (error := relative_distance(now, torch.tensor(then))) <= limit:
            yield Fault(name, None, f"its stored weights give an output {error:.2g} away from the one at export")
            return
