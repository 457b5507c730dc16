"""The start of every sandbox's command."""

import shutil

from megarl.errors import MegarlError


def bubblewrap(*, alternative: str = "") -> list[str]:
    """It shows the command no file, network or process until further flags do."""
    if not (bwrap := shutil.which("bwrap")):
        raise MegarlError(f"the sandbox needs bubblewrap (`apt install bubblewrap`){alternative}")
    return [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
