"""The routes."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from llama_export.serve.completions import Completion
from llama_export.serve.endpoints import Generating, Immediate, Pooled
from llama_export.serve.guard import Guard
from llama_export.serve.parameters import check_model, read_chat, read_completion
from llama_export.serve.pooling import read_classify, read_embeddings
from llama_export.serve.refusals import Refusal
from llama_export.serve.response_parameters import read_response
from llama_export.serve.responses import ResponseReply
from llama_export.serve.tokenizing import Tokenizing
from llama_export.serve.worker import Worker


def create_app(worker: Worker) -> FastAPI:
    settings = worker.settings
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(worker.metrics.counting)
    tokenizing = Tokenizing(worker.llm)
    posts: dict[str, Any] = {
        "/v1/chat/completions": Generating(worker, read_chat, partial(Completion, chat=True)),
        "/v1/completions": Generating(worker, read_completion, Completion),
        "/v1/responses": Generating(worker, read_response, ResponseReply),
        "/v1/embeddings": Pooled(worker, read_embeddings),
        "/classify": Pooled(worker, read_classify),
        "/tokenize": Immediate(worker, tokenizing.tokenize),
        "/detokenize": Immediate(worker, tokenizing.detokenize),
    }
    for path, endpoint in posts.items():
        app.router.add_route(path, endpoint, ["POST"])
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "llama-export",
        "max_model_len": worker.llm.manifest.max_context,
    }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_model(name, settings)
        return card

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        return tokenizing.info

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        if not worker.healthy:
            raise Refusal(503, "The model's runtime has failed. Restart the server.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        routes = f"POST {', '.join(posts)}; and GET /v1/models, /tokenizer_info, /health, /metrics"
        response = Refusal(error.status_code, f"{error.detail}. This server has {routes}.").response()
        response.headers.update(error.headers or {})
        return response

    return app
