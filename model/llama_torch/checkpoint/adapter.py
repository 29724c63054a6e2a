"""A PEFT LoRA adapter's folder: its options, its base model, and its tensors grouped by the module that they change."""

import math
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.files import open_file
from llama_torch.checkpoint.folder import ADAPTER_CONFIG, CONFIG, Folder, open_folder
from llama_torch.checkpoint.names import policy_weights, unwrapped, with_model_prefix
from llama_torch.checkpoint.stored import StoredTensors
from llama_torch.errors import Error

_OPTIONS = {
    # Read here or by the merge.
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern"),
    *("alpha_pattern", "use_rslora", "init_lora_weights", "modules_to_save", "trainable_token_indices"),
    *("target_parameters", "use_bdlora"),
    # These decide which tensors the adapter's file holds, and the merge follows the file.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias", "use_dora"),
    *("kasa_config", "ensure_weight_tying"),
    # These matter only in training, or only to layers that a LLaMA does not have.
    *("lora_dropout", "inference_mode", "auto_mapping", "peft_version", "runtime_config", "merge_weights"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "velora_config"),
    *("monteclora_config", "megatron_config", "megatron_core", "qalora_group_size", "use_qalora", "fan_in_fan_out"),
}
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga", "pissa", "olora")

_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(?:base_layer\.|token_adapter\.|modules_to_save\.(?:default\.)?)*"
    r"(?P<role>weight|bias|lora_.+|trainable_tokens_delta)"
)
_TRAINING_STATE = (".original_module.", ".lora_velora_", ".lora_monteclora_")
_HEADLESS_CLASS = re.compile(r"(Llama|Mistral|Qwen\d|Phi3|SmolLM3|Granite)Model")
_BITSANDBYTES_UPLOAD = re.compile(r"(.+?)(?:-unsloth)?-bnb-[48]bit", re.IGNORECASE)


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    options: Fields

    @classmethod
    def named(cls, name: str) -> "Adapter":
        """A folder, a Hugging Face id, or id@revision."""
        repository, _, revision = name.partition("@")
        local = Path(name).expanduser().exists()
        return cls.open(open_folder(name) if local else open_folder(repository, revision or None))

    @classmethod
    def open(cls, folder: Folder) -> "Adapter":
        if not folder.find(ADAPTER_CONFIG):
            raise Error(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}. Name the adapter's folder.")
        adapter = cls(folder, options := folder.fields(ADAPTER_CONFIG))
        if options.get("peft_type") != "LORA":
            raise options.refuse("peft_type", "Only LoRA adapters can be merged here. Merge it with PEFT first.")
        if options.get("task_type") not in (None, "CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"):
            raise options.refuse(
                "task_type", "Only CAUSAL_LM, SEQ_CLS and FEATURE_EXTRACTION adapters can be exported."
            )
        for key, value in options.values.items():
            if value and key in _UNMERGEABLE:
                raise options.refuse(key, "PEFT cannot merge such an adapter into its base, and neither can export.")
            if value and key not in _OPTIONS:
                raise options.refuse(key, "That LoRA option is unknown here. Merge the adapter with PEFT first.")
        if adapter.start not in _STARTS:
            raise options.refuse(
                "init_lora_weights",
                "It changes the base in a way that the adapter's files do not record. Merge it with PEFT first.",
            )
        return adapter

    @property
    def pinned(self) -> str:
        """What `lora` must be to open this same adapter from anywhere."""
        return f"{self.folder}@{self.folder.commit}" if self.folder.commit else str(self.folder)

    @property
    def start(self) -> str:
        return str(self.options.values.get("init_lora_weights", True)).lower()

    @property
    def task(self) -> str:
        """PEFT's task type. Training needs none, so a saved head and the class that was wrapped count too."""
        wrapped = str(self.options.section("auto_mapping").get("base_model_class"))
        if wrapped.endswith("ForSequenceClassification") or (self.saves_copy_of("score") and "score" in self.modules()):
            return "SEQ_CLS"
        headless = _HEADLESS_CLASS.fullmatch(wrapped)
        return self.options.get("task_type") or ("FEATURE_EXTRACTION" if headless else "CAUSAL_LM")

    def base(self) -> Folder:
        base = self._find_base()
        scheme = base.fields(CONFIG).section("quantization_config")
        if scheme.get("quant_method") == "bitsandbytes" or scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
            original = _BITSANDBYTES_UPLOAD.fullmatch(base.repository or "")
            raise Error(
                f"The adapter {self.folder} was trained on {base}, a bitsandbytes checkpoint, which cannot be read. "
                "Merge it into the 16-bit model that this was made from"
                + (f", which is probably {original[1]}" if original else "")
                + f": `llama-export export {original[1] if original else 'MODEL'} --lora {shlex.quote(self.pinned)}`."
            )
        return base

    def _find_base(self) -> Folder:
        cure = f"Give the base model as MODEL, with --lora {self.folder}."
        name = self.options.typed("base_model_name_or_path", str, "")
        if not name:
            raise Error(f"The adapter {self.folder} does not name its base model. {cure}")
        # A relative path was relative to wherever training ran: here, or often the folder that holds the adapter.
        places = (place / Path(name).expanduser() for place in (Path(), self.folder.path.parent, self.folder.path))
        if local := next((place for place in places if place.is_dir()), None):
            return open_folder(str(local))
        try:
            return open_folder(name, self.options.typed("revision", str, "") or None)
        except Error as cause:
            raise Error(f"The base of the adapter {self.folder} was not found. {cause} {cure}") from None

    def modules(self) -> dict[str, StoredTensors]:
        """For each module, its tensors by role, such as "lora_A.weight"."""
        path = self.folder.find("adapter_model.safetensors", True) or self.folder.find("adapter_model.bin", True)
        if not path:
            raise Error(f"{self.folder} has no adapter_model.safetensors or adapter_model.bin. Copy the whole adapter.")
        modules: dict[str, StoredTensors] = defaultdict(dict)
        for name, tensor in policy_weights(open_file(path), str(self.folder)).items():
            if not (match := _TENSOR.fullmatch(name)):
                raise Error(f"{path} holds {name}, which is no part of a LoRA adapter. Merge it with PEFT first.")
            if not any(mark in name for mark in _TRAINING_STATE):
                modules[with_model_prefix(match["module"])][match["role"]] = tensor
        if not modules:
            raise Error(f"{path} holds no weights. Save the adapter again.")
        return modules

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        if _ends_with(f"{module}.weight", self.options.typed("target_parameters", list, [])):
            module += ".weight"
        fields, key = self._setting("rank_pattern", "r", module)
        rank = fields.count(key, 8)
        fields, key = self._setting("alpha_pattern", "lora_alpha", module)
        alpha = fields.number(key, 8, above=-math.inf)
        return rank, alpha / (math.sqrt(rank) if self.options.flag("use_rslora") else rank)

    def saves_copy_of(self, module: str) -> bool:
        return module.endswith(tuple(map(str, self.options.typed("modules_to_save", list, []))))

    def trained_tokens(self, module: str) -> list[int]:
        tokens = self.options.get("trainable_token_indices")
        if isinstance(tokens, dict):
            own = (listed for name, listed in tokens.items() if module.endswith(name))
            tokens = next(own, next(iter(tokens.values()), None))  # a tied head repeats the embedding's
        return tokens if isinstance(tokens, list) else []

    def _setting(self, patterns_key: str, key: str, module: str) -> tuple[Fields, str]:
        """Where a module's value stands: under the first pattern that matches it, or else under the general key."""
        patterns = self.options.section(patterns_key)
        names = [module]
        if patterns.values and self.task == "FEATURE_EXTRACTION":  # as a model without a head calls it
            names.append(module.removeprefix("model."))
        try:
            matching = (
                text for text in patterns.values for name in names if re.fullmatch(rf"(.*\.)?({unwrapped(text)})", name)
            )
            pattern = next(matching, None)
        except re.error as cause:
            raise self.options.refuse(patterns_key, f"Its keys must be regular expressions ({cause}).") from None
        return (self.options, key) if pattern is None else (patterns, pattern)


def _ends_with(name: str, endings: list[str]) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)
