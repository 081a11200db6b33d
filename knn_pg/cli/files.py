"""Which arguments name a file to read."""

import os
import sys
from typing import Any

_READ_ENDINGS = (
    *(".csv", ".tsv", ".txt", ".gz", ".json", ".jsonl", ".ndjson"),
    *(".parquet", ".xlsx", ".xlsm", ".ods", ".xls"),
)


def is_file(argument: str) -> bool:
    """A mistyped path counts too, so that it is reported as a missing file and not as a bad row."""
    named_like_one = argument.lower().endswith(_READ_ENDINGS) and not {"=", ","} & set(argument)
    return argument == "-" or named_like_one or (os.path.exists(argument) and not os.path.isdir(argument))


def source(argument: str) -> Any:
    return sys.stdin.buffer if argument == "-" else argument
