"""How torch's threads wait for work."""

import os


def spin_briefly() -> dict[str, str]:
    """Settings for a process that has yet to import torch, unless the user has chosen.

    By default a thread spins for milliseconds after each operation. If another process has taken its
    partner's core, that makes generation twenty times slower.
    """
    return {} if {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys() else {"GOMP_SPINCOUNT": "10000"}
