"""The `loader` command of a wheel: hands the process over to the program inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "loader", ["loader", *sys.argv[1:]])


if __name__ == "__main__":
    main()
