"""Recognize file formats that are not supported, so that they are rejected by name and never parsed as CSV."""

import re

from knn_pg.errors import InvalidInput

_UNSUPPORTED_SIGNATURES = {
    rb"\xd0\xcf\x11\xe0": "an old .xls workbook, or a workbook with a password",
    rb"(?s)PK\x03\x04.{26}mimetypeapplication/vnd\.oasis": "an OpenDocument file",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed, other than as a path that ends in .gz",
    rb"ARROW1\x00|FEA1\x00": "an Arrow or Feather file",
    rb"SQLite format 3\x00": "an SQLite database",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x04\x05]\x95": "a Python pickle",
    rb"%PDF-\d": "a PDF document",
    rb"\{\\rtf\d": "an RTF document",
    rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml\s|!doctype\s|html[\s>]|table[\s>])": "HTML or XML",
}


def reject_unsupported_format(data: bytes) -> None:
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data):
            raise InvalidInput(f"The file is {description}.", "Convert it to CSV, .xlsx, JSON Lines or Parquet.")
