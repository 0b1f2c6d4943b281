"""An HTTP server for OpenAI's, Anthropic's and Ollama's clients. It needs the extra `server`."""

from cuca._extras import require

require("server", "starlette", "prometheus_client")

from cuca.server.app import create_app  # noqa: E402

__all__ = ["create_app"]
