"""What some tests need of the machine. Without it they skip, with a line that says what to install."""

import functools
import os
import shutil
import subprocess

import pytest

# A network with nothing else in it, as torchrun's own store listens on every interface. It has an address
# and a default route that lead nowhere, so that a library which prefers those to loopback shows it.
_NETWORK = "ip link set lo up && ip addr add 192.0.2.1 dev lo && ip route add default dev lo src 192.0.2.1"
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", f'{_NETWORK} && exec "$@"', "-"]

_ALLOW_NAMESPACES = (
    "allow user namespaces (on Ubuntu `sysctl kernel.apparmor_restrict_unprivileged_userns=0`; "
    "docs/install.md has Docker's options)"
)


def require(need):
    """Skip the running test unless the machine has `need`. `@pytest.mark.needs(need)` does the same."""
    if reason := _lack(need):
        pytest.skip(reason)


@functools.cache
def _lack(need):
    """Why this machine does not meet the need, with the remedy. None if it does."""
    match need:
        case "bubblewrap":
            probe = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
            return _not_installed(bwrap="bubblewrap") or _forbidden(probe, _ALLOW_NAMESPACES)
        case "namespaces":
            missing = _not_installed(unshare="util-linux", ip="iproute2")
            return missing or _forbidden([*ISOLATED, "true"], _ALLOW_NAMESPACES)
        case "slurm":
            programs = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client"}
            missing = _not_installed(**programs, munged="munge", ip="iproute2")
            if os.geteuid() != 0:
                return "needs root, for a private Slurm cluster" + (f", and {missing}" if missing else "")
            probe = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]
            return missing or _forbidden(probe, "give the container CAP_SYS_ADMIN")
        case "compiler":
            return _not_installed(gcc="gcc libc6-dev")
    raise ValueError(f"there is no need called {need!r}")


def _not_installed(**packages):
    """`packages` maps each program to the Debian package that has it."""
    if missing := {program: package for program, package in packages.items() if not shutil.which(program)}:
        return f"needs {', '.join(missing)}: apt install {' '.join(missing.values())}"
    return None


def _forbidden(probe, remedy):
    done = subprocess.run(probe, capture_output=True, text=True)
    return f"{probe[0]} is forbidden here ({done.stderr.strip()}): {remedy}" if done.returncode else None
