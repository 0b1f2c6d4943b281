"""Drafters trained on a model's hidden states. `rust/engine/src/speculate/` runs them."""

from cuca.models.drafters.base import Drafter
from cuca.models.drafters.features import dflash, eagle3
from cuca.models.drafters.mtp import ASSISTANT, assistant, has_mtp_block, mtp_block

__all__ = ["ASSISTANT", "FILES", "Drafter", "has_mtp_block", "mtp_block"]

FILES = {ASSISTANT: assistant, "dflash": dflash, "eagle3": eagle3}
"""Those that have a file of their own, by its architecture."""
