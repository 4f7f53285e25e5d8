"""Replace a file whole, or not at all."""

import os
import secrets
import shutil
from pathlib import Path

from ..errors import BadValue


def unwritable(file: str, error: OSError) -> BadValue:
    return BadValue(f"{file} cannot be written: {error.strerror}. Choose another path.")


def replace(file: str, text: str) -> None:
    content = text.encode()
    target = Path(os.path.realpath(file))  # A link stays a link.
    draft = target.with_name(f".accelbench-{secrets.token_hex(8)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(file, error) from None
