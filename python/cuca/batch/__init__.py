"""Jobs in OpenAI's batch file format, which resume where they stopped."""

from cuca.batch.fingerprint import fingerprint
from cuca.batch.job import Job, Tally

__all__ = ["Job", "Tally", "fingerprint"]
