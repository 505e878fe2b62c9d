"""Copies of a user's sampler and pruner, for another process or another search."""

import io
import threading
from typing import Any

import cloudpickle

LOCK = type(threading.Lock())


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Optuna's genetic samplers hold a lock, which cannot be pickled.
        return (threading.Lock, ()) if isinstance(value, LOCK) else super().reducer_override(value)


def pickled(value: Any) -> bytes:
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
