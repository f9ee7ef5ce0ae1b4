"""Who may reach a server: the same for one model and for several."""

from collections.abc import Mapping, Sequence

from cpu_backend.errors import Refusal
from cpu_backend.host import settings

LOOPBACK = "127.0.0.1"
OPEN_ROUTES = ("/health", "/version", "/metrics")


def api_keys(given: Sequence[str | None] | None, environ: Mapping[str, str]) -> list[str]:
    """HTTP drops the white space around a header, so a key that kept it could never match."""
    if not given:
        key = environ.get(settings.API_KEY, "").strip()
        return [key] if key else []
    keys = [(key or "").strip() for key in given]
    if not all(keys):
        raise Refusal(
            "--api-key is empty, on the command line or in the file of --config, which would "
            "leave the server open. Give a key, or remove the option."
        )
    return keys
