"""Writes down all that a launcher has given it, and prints a few lines."""

import json
import os
import sys


def main():
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    seen = {
        "environment": dict(os.environ),
        "argv": sys.argv,
        "path": sys.path,
        "name": [__name__, __file__, __package__],
        "unbuffered": sys.stdout.write_through,
        "leads_group": os.getpgrp() == os.getpid(),
    }
    with open(f"seen-{attempt}-{rank}.json", "w") as file:
        json.dump(seen, file)
    os.write(1, f"out of {rank}\nloss, of {rank}\n".encode())
    os.write(2, f"mirror err of {rank}\n".encode())
    if int(attempt) < int(os.environ.get("FAILURES", 0)):
        raise OSError("on purpose")


if __name__ == "__main__":
    # The template does this import ahead in any case. torchrun's workers are spared it.
    if "FAILURES" in os.environ:
        from torch.distributed.elastic.multiprocessing.errors import record

        main = record(main)
    main()
