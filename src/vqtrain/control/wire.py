"""openpi's messages: msgpack, with an array as a map of its bytes, type and shape. Nothing is unpickled."""

from typing import Any

import msgpack
import numpy as np

from vqtrain.errors import UsageError, first_line

# Far more than an observation has, but few enough to bound the memory of an unpacked message.
_MOST_ENTRIES = 4096


def _from_map(entries: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in entries:
        return entries[b"data"]
    if b"__ndarray__" not in entries:
        return entries
    dtype = np.dtype(str(entries[b"dtype"]))
    if dtype.kind not in "biufSU":
        raise ValueError(f"an array holds {dtype}, not numbers or text")
    return np.frombuffer(entries[b"data"], dtype).reshape(entries[b"shape"])


def unpack(message: bytes | str) -> dict[Any, Any]:
    if isinstance(message, str):
        raise UsageError("The message is text. Send a binary one: a dict, packed as openpi-client does it.")
    try:
        content = msgpack.unpackb(
            message, object_hook=_from_map, max_array_len=_MOST_ENTRIES, max_map_len=_MOST_ENTRIES
        )
    except (ValueError, TypeError, KeyError, SyntaxError, OverflowError, msgpack.UnpackException) as error:
        raise UsageError(f"The message is malformed ({first_line(error)}). Pack it as openpi-client does.") from error
    if not isinstance(content, dict):
        raise UsageError(f"The message holds a {type(content).__name__}. Send the observation as a dict.")
    return content


def _to_map(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def pack(content: dict[str, Any]) -> bytes:
    return bytes(msgpack.packb(content, default=_to_map))
