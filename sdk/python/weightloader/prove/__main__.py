"""python -m weightloader.prove"""

import argparse
import json
import sys

import transformers

from .. import LoaderError, UsageError
from . import prove

_STATUSES = {"same": 0, "different": 1, "not run": 3}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m weightloader.prove",
        description="Runs a plain decoder on a plugin's tensors and description, whole and split, "
        "and compares its logits with transformers'.",
        epilog="Exit status: 0 the same; 1 different, or the model does not load; 2 a wrong "
        "command line; 3 the comparison cannot be made.",
    )
    add = parser.add_argument
    add("model", help="a folder, or an org/name in the local Hugging Face cache")
    add("--plugin", help="a plugin's name or file (default: detected)")
    add("--tp", type=int, help="ranks (default: 2, or the fewest that divide the heads)")
    add("--tokens", type=int, default=32, help="the length of the random text (default: 32)")
    add("--trust-remote-code", action="store_true", help="let transformers run the model's code")
    add("--json", action="store_true", help="print one JSON object")
    options = vars(parser.parse_args())
    as_json = options.pop("json")
    transformers.logging.disable_progress_bar()
    try:
        report = prove(**options)
    except LoaderError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    if as_json:
        print(json.dumps(report))
    else:
        for run in report["runs"]:
            split = f"tp {run['tp']}" if run["tp"] > 1 else "whole"
            split += f", ep {run['ep']}" if run["ep"] > 1 else ""
            print(f"{run['result']:<11}{split}: {run['message']}")
        for note in report["notes"]:
            print(f"{'note':<11}{note}")
    return _STATUSES[report["result"]]


if __name__ == "__main__":
    sys.exit(main())
