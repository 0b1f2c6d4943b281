"""OpenAI's, Anthropic's and Ollama's request bodies, answered by a model."""

from cuca.protocols.errors import ApiError
from cuca.protocols.exchange import Exchange
from cuca.protocols.service import ROUTES, ModelService, Service
from cuca.protocols.wire import parse_body

__all__ = ["ROUTES", "ApiError", "Exchange", "ModelService", "Service", "parse_body"]
