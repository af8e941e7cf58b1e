"""Seeds that depend on a name, and not on the order in which things are made."""

import hashlib


def derive_seed(seed: int, name: str) -> int:
    """A 63-bit seed for `name`, the same in every process."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
