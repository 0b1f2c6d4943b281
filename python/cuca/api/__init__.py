"""OpenAI's and Anthropic's request bodies, answered by a model, for the server and batch jobs."""

from cuca.api.errors import ApiError
from cuca.api.service import ROUTES, ModelService, Service, parse_body

__all__ = ["ROUTES", "ApiError", "ModelService", "Service", "parse_body"]
