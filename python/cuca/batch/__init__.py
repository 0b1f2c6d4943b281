"""Jobs that resume where they stopped: in OpenAI's batch file format, or on `tables`."""

from cuca.batch.job import Job, Tally
from cuca.batch.rows import check_has_valid_row
from cuca.batch.settings import Settings

__all__ = ["Job", "Settings", "Tally", "check_has_valid_row"]
