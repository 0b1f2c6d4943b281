"""Which device holds which layers, and how large each pool of memory is."""

from cuca.placement.limits import Limits
from cuca.placement.report import Part, Placement

__all__ = ["Limits", "Part", "Placement"]
