"""A typed record from each of many documents: python examples/extract.py [MODEL]"""

import os
import sys

from pydantic import BaseModel, Field

import cuca

SOURCE = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = [
    "Order 17: please send 3 lamps to Oslo.",
    "We need 12 chairs for the office in Lima.",
    "Ship 40 plates to Cairo before the weekend.",
]


class Order(BaseModel):
    item: str = Field(max_length=30)
    quantity: int = Field(ge=1, le=1000)
    city: str = Field(max_length=30)


def conversation(document: str) -> list[dict[str, str]]:
    # What all the conversations share comes first, so that it is computed only once.
    return [
        {"role": "system", "content": "Extract the order from the text, as JSON."},
        {"role": "user", "content": "Deliver 5 desks to Bern."},
        {"role": "assistant", "content": '{"item": "desks", "quantity": 5, "city": "Bern"}'},
        {"role": "user", "content": document},
    ]


with cuca.load(SOURCE, device=os.environ.get("CUCA_LOCAL_DEVICE") or "cpu") as model:
    # The input is read lazily, so it may as well be a generator over a million files.
    conversations = map(conversation, DOCUMENTS)
    options = {"schema": Order, "show_schema": False, "temperature": 0, "max_tokens": 100}
    for index, reply in model.chat_many(conversations, **options):
        try:
            if isinstance(reply, cuca.CucaError):
                raise reply
            print(index, repr(reply.parsed))
        except cuca.CucaError as error:
            print(index, "failed:", error)
