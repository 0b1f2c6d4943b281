"""An HTTP server that OpenAI's and Anthropic's clients can use. It needs the extra `server`."""

from cuca._extras import require

require("server", "starlette", "prometheus_client")

from cuca.server.app import create_app  # noqa: E402

__all__ = ["create_app"]
