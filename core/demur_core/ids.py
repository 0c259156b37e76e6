"""Time-ordered unique ids."""

import random
import time


def generate_id() -> str:
    """Return 32 hexadecimal digits: a 48-bit timestamp in milliseconds, then 80 random bits.

    The timestamp keeps inserts at the end of a database index. An id is not a secret, and
    `os.urandom` would release the GIL on the request path.
    """
    return f"{time.time_ns() // 1_000_000:012x}{random.randbytes(10).hex()}"
