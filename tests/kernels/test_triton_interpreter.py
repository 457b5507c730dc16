import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.engines
@pytest.mark.parametrize("marks", ["not engines", pytest.param("engines", marks=pytest.mark.slow)])
def test_the_same_tests_pass_in_the_interpreter(marks):
    """pytest also fails if it selects no test."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent]
    result = subprocess.run(
        [*command, "-k", "triton-interpreted", "-m", marks],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
