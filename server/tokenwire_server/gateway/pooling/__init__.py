"""The routes of a model that embeds, reranks or classifies."""

from functools import partial

from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error
from tokenwire_server.gateway.pooling.classifying import classify
from tokenwire_server.gateway.pooling.embeddings import embed
from tokenwire_server.gateway.pooling.reranking import rerank, score

_HANDLERS = {
    "/v1/embeddings": embed,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), rerank),
    **dict.fromkeys(("/score", "/v1/score"), score),
    "/classify": classify,
}


class PoolingApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> Routes:
        return {
            path: Route(partial(handle, self._backend), send_error, ("POST",), has_body=True)
            for path, handle in _HANDLERS.items()
        }
