"""Spares the slow tests the freeing of PyTorch's modules, a second of each worker's time.

The quick tests take their workers through the whole of Python's shutdown.
"""

import atexit
import os
import sys
import threading


def leave():
    """For a script's last line. Threads and exit handlers still run to their ends."""
    if "TEST_HASTY" in os.environ:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)
