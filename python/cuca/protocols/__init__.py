"""OpenAI's and Anthropic's request bodies, answered by a model, for the server and batch jobs."""

from cuca.protocols.errors import ApiError
from cuca.protocols.service import ROUTES, ModelService, Service, parse_body

__all__ = ["ROUTES", "ApiError", "ModelService", "Service", "parse_body"]
