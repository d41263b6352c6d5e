"""A fixture for tests of studies and searches that do not depend on worker processes."""

import pytest

from rlkit.workers.local import LocalProcesses
from rlkit.workers.protocols import execute_job, serialize_job


@pytest.fixture
def inline_workers(monkeypatch):
    """Execute jobs in this process. Use it with `workers=1`."""

    def execute(backend, job, expected_digests):
        return execute_job(serialize_job(job, expected_digests, is_local=True), job.directory, {})

    monkeypatch.setattr(LocalProcesses, "execute", execute)
