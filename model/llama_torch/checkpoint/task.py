"""What a checkpoint is for: to generate, to embed or to classify."""

from dataclasses import replace

from llama_torch.checkpoint.adapter import Adapter
from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.folder import CONFIG, Folder
from llama_torch.checkpoint.layout import SCORE
from llama_torch.checkpoint.sentence_files import MODULES, embeds, read_sentence_files
from llama_torch.checkpoint.stored import StoredTensors
from llama_torch.checkpoint.tokenizer import read_tokenizer
from llama_torch.config import CLASSIFY, EMBED, GENERATE, Config
from llama_torch.errors import Error
from llama_torch.pooling import Pooling

_MOST_LABELS = 1 << 20
_ACTIVATIONS = {"regression": None, "multi_label_classification": "sigmoid"}  # by problem_type
_OWN_CLASSES = {EMBED: "AutoModel", CLASSIFY: "AutoModelForSequenceClassification"}


def with_task(config: Config, base: Folder, adapter: Adapter | None) -> Config:
    """No weights are read, so an adapter's own number of labels is not known yet."""
    fields, adapted = base.fields(CONFIG), adapter.task if adapter else None
    classes = [str(name) for name in fields.typed("architectures", list, [])]
    if adapted == "SEQ_CLS":
        task = CLASSIFY
    elif _sentence_folder(base, adapter):
        task = EMBED
    elif adapter and adapted == "FEATURE_EXTRACTION":
        raise Error(
            f"The adapter {adapter.folder} was trained without a head, and neither it nor its base has a {MODULES} "
            "that says how to pool. Save it with sentence-transformers."
        )
    elif any(name.endswith("ForSequenceClassification") for name in classes):
        task = CLASSIFY
    elif any("RewardModel" in name for name in classes):  # or its value head is left out, and the rest generates
        raise fields.refuse(
            "architectures",
            f"That reward model scores with code of its own. If its head is just {SCORE}, applied to the last token, "
            "save it as a ForSequenceClassification model.",
        )
    else:
        return config
    if config.family != "phi3" and _OWN_CLASSES[task] in fields.section("auto_map").values:  # Phi's is transformers'
        raise fields.refuse(
            "auto_map",
            "The model brings its own code, which may attend in both directions, and only causal attention can be "
            "exported. Remove the key if that code computes what transformers does.",
        )
    labels = _labels(_head_settings(base, adapter)) if task == CLASSIFY else ()
    return replace(config, task=task, labels=labels, tied_head=False, logit_scale=1.0)


def settle_task(config: Config, weights: StoredTensors, adapter: Adapter | None) -> tuple[Config, StoredTensors]:
    """Leave out a vocabulary head that is not used. A classifier's head may come with its adapter."""
    if config.task == GENERATE:
        return config, weights
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith("lm_head.")}
    if adapter and config.task == CLASSIFY:
        if score := adapter.modules().get("score", {}).get("weight"):
            weights[SCORE] = score
            if score.shape and score.shape[0] != len(config.labels):
                config = replace(config, labels=_numbered(score.shape[0]))
        elif SCORE not in weights:
            raise Error(
                f"Neither the adapter {adapter.folder} nor its base holds {SCORE}, the head that was trained. "
                'Train with task_type="SEQ_CLS", which saves it.'
            )
    return config, weights


def embedding_pooling(config: Config, base: Folder, adapter: Adapter | None) -> Pooling | None:
    if config.task == EMBED and (folder := _sentence_folder(base, adapter)):
        positions = base.fields(CONFIG).count("max_position_embeddings", config.max_positions)
        return read_sentence_files(folder, base, positions)
    return None


def classifier_pooling(config: Config, base: Folder, adapter: Adapter | None) -> Pooling | None:
    """Once `settle_task` has counted the labels."""
    if config.task != CLASSIFY:
        return None
    problem = str(_head_settings(base, adapter).get("problem_type"))
    activation = _ACTIVATIONS.get(problem, "sigmoid" if len(config.labels) == 1 else "softmax")
    return Pooling(pad_token_id=_pad_token(config, base, adapter), activation=activation)


def _head_settings(base: Folder, adapter: Adapter | None) -> Fields:
    """PEFT saves no config, but a trainer may leave one beside the adapter."""
    return (adapter.folder if adapter and adapter.folder.find(CONFIG) else base).fields(CONFIG)


def _pad_token(config: Config, base: Folder, adapter: Adapter | None) -> int | None:
    """It decides which token is scored. Trainers copy the tokenizer's into the config, which an adapter then loses."""
    for folder in [adapter.folder, base] if adapter else [base]:
        if (fields := folder.fields(CONFIG)).get("pad_token_id") is not None:
            return fields.count("pad_token_id", least=-1)
        if adapter and (found := read_tokenizer(folder, config.family)) and "pad_token" in found[1]:
            return found[0].token_to_id(found[1]["pad_token"])
    return None


def _sentence_folder(base: Folder, adapter: Adapter | None) -> Folder | None:
    return next(filter(embeds, [adapter.folder, base] if adapter else [base]), None)


def _labels(fields: Fields) -> tuple[str, ...]:
    names = fields.section("id2label").values
    count = fields.count("num_labels", len(names) or 2, most=_MOST_LABELS)
    if len(names) != count:
        return _numbered(count)
    if names.keys() != set(map(str, range(count))):
        raise fields.refuse("id2label", f"It must name each label from 0 to {count - 1}.")
    return tuple(str(names[str(index)]) for index in range(count))


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))
