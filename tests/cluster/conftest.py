import os

import pytest


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    """The suite may itself have been started by Slurm or mpirun."""
    for name in list(os.environ):
        if name.startswith(("GRADREDUCE_", "OMPI_", "PMIX_", "SLURM_", "GLOO_")):
            monkeypatch.delenv(name)
