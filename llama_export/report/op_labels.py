"""Names for an artifact and its ops that a reader of the model's code would know."""

import re
from pathlib import Path

import onnx

from llama_export.artifact.manifest import TRACED, Manifest, check_files
from llama_ops.catalog import OP_TYPES

# By name, which a quantized op takes over from the one that it replaces. Other nodes only move values.
_OP = re.compile(rf"[^/]+/({'|'.join(OP_TYPES.values())}|Add)_\d+")


def op_labels(folder: Path, manifest: Manifest) -> dict[str, str]:
    """For each traced op, such as "layers.3/Linear_1", its type and its module: "Linear (out)"."""
    folder, manifest = manifest.shares(folder)[0]  # all ranks have the same ops
    check_files(folder, manifest, TRACED)
    labels = {}
    for node in onnx.load(folder / TRACED, load_external_data=False).graph.node:
        if op := _OP.fullmatch(node.name):
            module = re.search(r"(?:layers\.\d+|head)\.(\w+)\.weight", " ".join(node.input))
            name = "logits" if node.name == "head/Linear_0" else module and module[1]
            labels[node.name] = f"{op[1]} ({name})" if name else op[1]
    return labels
