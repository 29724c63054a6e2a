"""Taking out of a checkpoint's or an adapter's names what training tools left in them."""

import logging
import re

from llama_torch.checkpoint.stored import StoredTensors
from llama_torch.errors import Error

log = logging.getLogger("llama_export")

# Each is the attribute under which a wrapper keeps the module that it wraps, at any depth of the model.
_WRAPPERS = (
    "_orig_mod",  # torch.compile
    "module",  # DataParallel, DistributedDataParallel and DeepSpeed
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",  # activation checkpointing
    "_forward_module",  # Lightning
    "pretrained_model",  # TRL's model with a value head
    "policy",  # TRL's PPO trainer
)
_CRITICS = ("v_head", "value_head", "value_model", "critic_backbone")


def _any_step(steps: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?<![^.])({'|'.join(steps)})\.")


_WRAPPER, _CRITIC = _any_step(_WRAPPERS), _any_step(_CRITICS)


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


def with_model_prefix(name: str) -> str:
    """A model saved without its head has no "model." in its names."""
    return f"model.{name}" if name.partition(".")[0] in ("embed_tokens", "layers", "norm") else name


def policy_weights(stored: StoredTensors, source: str) -> StoredTensors:
    """The weights under the names that the model itself gives them, and without a value head."""
    names: dict[str, str] = {}
    critics = set()
    for name in stored:
        if critic := _CRITIC.search(name):
            critics.add(critic[1])
        elif (twin := names.setdefault(unwrapped(name), name)) != name:
            raise Error(f"{source} holds both {twin} and {name}, which are one weight. Save it again with one of them.")
    if critics:
        log.warning("Leaving out the value head of %s (%s): only training uses it.", source, ", ".join(sorted(critics)))
    return {plain: stored[name] for plain, name in names.items()}
