"""Jobs on tables: a prompt is filled in from each row, and the answer becomes new columns."""

from cuca.batch.tables.formats import is_table, open_table
from cuca.batch.tables.job import TableJob, journal_of
from cuca.batch.tables.table import TextOptions
from cuca.batch.tables.tasks import Chat, Embedding, Prompt, Task
from cuca.batch.tables.template import Template

__all__ = [
    "Chat",
    "Embedding",
    "Prompt",
    "TableJob",
    "Task",
    "Template",
    "TextOptions",
    "is_table",
    "journal_of",
    "open_table",
]
