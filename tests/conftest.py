import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings
from support import ACTLAB

# Tests run side by side, and the threads of PyTorch and BLAS would spin while they wait for a core.
os.environ["MKL_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(here):
    """Run the real command, and hold it to an exit code and to no traceback or warning."""

    def run(*arguments, code=0, env=None, **options):
        environment = {**os.environ, "COLUMNS": "80", "PYTHONIOENCODING": "utf-8", **(env or {})}
        done = subprocess.run(
            [*ACTLAB, *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            env=environment,
            timeout=200,
            **options,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr and "Warning" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def posix():
    if sys.platform != "linux":
        pytest.skip("uses Linux's signals and limits")
