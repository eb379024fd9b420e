"""Has each GPU multiply matrices whose product is known. An argument names another device.

It exits with 77 where it cannot tell, and with 1 where a device is at fault.
"""

from __future__ import annotations

import sys

CANNOT_TELL = 77
SIZE = 1024


def main() -> int:
    try:
        import torch
    except ImportError as error:
        print(f"PyTorch cannot be imported: {error}")
        return CANNOT_TELL
    devices = sys.argv[1:] or [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not devices:
        print("PyTorch finds no GPU")
        return CANNOT_TELL
    # Small whole numbers, which every precision of a matrix unit multiplies exactly.
    left, right = torch.randint(-4, 5, (2, SIZE, SIZE)).float()
    expected = left @ right
    for device in devices:
        try:
            is_right = torch.equal((left.to(device) @ right.to(device)).cpu(), expected)
        except RuntimeError as error:
            print(f"{device}: {str(error).splitlines()[0]}")
            return CANNOT_TELL if "out of memory" in str(error) else 1
        if not is_right:
            print(f"{device} gives a wrong product")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
