"""Content-addressed artifacts on disk: a key leads to names, a name to a SHA-256, that to bytes.

Everything here is plain bytes or JSON. It is checked on every read, and can be made again.
"""

from cpu_backend.store.entry import Damaged, Key
from cpu_backend.store.mapping import Mapped
from cpu_backend.store.store import Lease, Store

__all__ = ["Damaged", "Key", "Lease", "Mapped", "Store"]
