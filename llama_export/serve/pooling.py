"""/v1/embeddings in OpenAI's shape, and /classify in vLLM's."""

import base64
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from llama_export.backends.protocol import Floats
from llama_export.generation.llm import LLM
from llama_export.generation.pooled_request import PooledRequest
from llama_export.generation.tasks import require_task
from llama_export.serve.fields import Fields
from llama_export.serve.messages import read_messages
from llama_export.serve.refusals import to_json
from llama_export.serve.settings import MAX_INPUTS
from llama_torch.config import CLASSIFY, EMBED
from llama_torch.errors import Error


class PooledCall(NamedTuple):
    requests: list[PooledRequest]
    item: Callable[[Floats], dict[str, Any]]  # what the reply says of one vector

    def reply(self, model: str) -> str:
        """As JSON, written a vector at a time: all at once would hold the GIL, and so every other call, for seconds."""
        data = (to_json({"index": index, **self.item(request.vector)}) for index, request in enumerate(self.requests))
        tokens = sum(request.prompt_tokens for request in self.requests)
        fields = {
            "id": f"pool-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return f'{to_json(fields).removesuffix("}")},"data":[{",".join(data)}]}}'


def read_embeddings(llm: LLM, fields: Fields, check_wanted: Callable[[], None]) -> PooledCall:
    require_task(llm.manifest, EMBED, "/v1/embeddings")
    if (encoding := fields.take("encoding_format", str)) not in (None, "float", "base64"):
        raise fields.refuse("encoding_format", "must be float or base64")

    def item(vector: Floats) -> dict[str, Any]:
        values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
        return {"object": "embedding", "embedding": values}

    options = {"prompt_name": fields.take("prompt_name", str), "dimensions": fields.take("dimensions", int)}
    return PooledCall(_requests(llm, fields, check_wanted, options), item)


def read_classify(llm: LLM, fields: Fields, check_wanted: Callable[[], None]) -> PooledCall:
    require_task(llm.manifest, CLASSIFY, "/classify")
    raw = fields.take("use_activation", bool) is False

    def item(scores: Floats) -> dict[str, Any]:
        probs = scores if raw else llm.pooler.probabilities(scores)
        return {"label": llm.pooler.label(scores), "probs": probs.tolist(), "num_classes": len(scores)}

    return PooledCall(_requests(llm, fields, check_wanted, {}), item)


def _requests(
    llm: LLM, fields: Fields, check_wanted: Callable[[], None], options: dict[str, Any]
) -> list[PooledRequest]:
    request = llm.pooler.requests(**options, truncate_prompt_tokens=fields.take("truncate_prompt_tokens", int))
    prompts = _inputs(fields)
    fields.ignore("user")
    fields.close()
    requests = []
    for index, prompt in enumerate(prompts):
        check_wanted()
        try:
            requests.append(request(prompt))
        except Error as cause:
            raise type(cause)(f"input[{index}]: {cause}") from None
    return requests


def _inputs(fields: Fields) -> list[Any]:
    if fields.peek("messages") is not None:
        if fields.peek("input") is not None:
            raise fields.refuse("input", "cannot go with messages")
        return [read_messages(fields)]
    given = fields.take("input", required=True)
    prompts = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
    if len(prompts) > MAX_INPUTS:
        raise fields.refuse("input", f"holds more than {MAX_INPUTS:,} texts. Send them in parts")
    if not all(isinstance(p, str) or (isinstance(p, list) and all(type(id) is int for id in p)) for p in prompts):
        raise fields.refuse("input", "must be a string or a list of token ids, or a list of those")
    return prompts
