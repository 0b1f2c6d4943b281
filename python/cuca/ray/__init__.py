"""One model over several workers, Ray Data, and Ray Serve. They need the extra `ray`."""

from cuca._extras import require

require("ray", "ray")

from cuca.ray.cluster import local_cluster  # noqa: E402
from cuca.ray.data import embed, generate  # noqa: E402
from cuca.ray.loading import load, plan  # noqa: E402
from cuca.ray.serve import build_app  # noqa: E402

__all__ = ["build_app", "embed", "generate", "load", "local_cluster", "plan"]
