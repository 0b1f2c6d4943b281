"""A typed record from each scan in a folder: python examples/scans.py FOLDER [MODEL]"""

import os
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

import cuca

if len(sys.argv) < 2:
    sys.exit(__doc__)
SOURCE = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct"
SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp"}
SCANS = sorted(path for path in Path(sys.argv[1]).iterdir() if path.suffix.lower() in SUFFIXES)


class Receipt(BaseModel):
    shop: str = Field(max_length=40)
    total: str = Field(pattern=r"^[0-9]{1,6}\.[0-9]{2}$")  # money is no float


def conversation(scan: Path) -> list[dict[str, Any]]:
    question = "Give the name of the shop and the total of this receipt, as JSON."
    parts = [{"type": "image", "image": scan}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


# A receipt needs no more than 512 tokens. Dense pages read better without that bound.
device = os.environ.get("CUCA_LOCAL_DEVICE") or "cpu"
with cuca.load(SOURCE, device=device, max_image_tokens=512) as model:
    options = {"schema": Receipt, "show_schema": False, "temperature": 0, "max_tokens": 400}
    # A file is opened only when its turn comes, and a damaged one fails alone.
    for index, reply in model.chat_many(map(conversation, SCANS), **options):
        try:
            if isinstance(reply, cuca.CucaError):
                raise reply
            print(SCANS[index].name, repr(reply.parsed))
        except cuca.CucaError as error:
            print(SCANS[index].name, "failed:", error)
