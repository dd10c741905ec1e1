"""Tells inspection about a request, in its own terms."""

from ..inspection.context import Context, Offer, Prompt
from ..wire.api import Api
from ..wire.request import Request
from .judgement import RequestFacts


def context_for(request: Request, api: Api, engine_model: str = "") -> Context:
    return Context(
        lambda: Offer(request.schemas, request.allowed, request.parallel, request.structured),
        lambda: Prompt(**request.texts),
        raw=api.raw,
        model=engine_model or request.model,
    )


def facts_of(request: Request) -> RequestFacts:
    return RequestFacts(
        request.tool_count, request.rounds, request.sampling, request.dp_rank, request.conversation
    )
