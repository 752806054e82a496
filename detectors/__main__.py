"""The fracconv-detect command, also `python -m detectors`."""

import io
import sys
import time


def main() -> None:
    started = time.monotonic()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every script.
    try:
        from detectors.cli.app import run

        run(sys.argv[1:], started)
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: fracconv-detect needs {error.name}; in a clone of fracconv, run: "
            'pip install ".[detectors]"'
        )


if __name__ == "__main__":
    main()
