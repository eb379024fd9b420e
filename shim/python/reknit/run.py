"""``python -m reknit.run``: the same as ``reknit run``, with this interpreter for the workers."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig


def main() -> None:
    schemes = [sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")]
    folders = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    binary = shutil.which("reknit", path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    if binary is None:
        sys.exit(
            f"error: the reknit command is not in {folders[0]} or on the PATH; reinstall reknit"
        )
    chosen = os.environ.get("REKNIT_PYTHON") or os.environ.get("PYTHON_EXEC")
    python = [] if chosen else ["--python", sys.executable]
    os.execv(binary, [binary, "run", *python, *sys.argv[1:]])


if __name__ == "__main__":
    main()
