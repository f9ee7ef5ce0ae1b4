"""What stops a server, whatever its model. Start-up, `serve`, `doctor` and `plan` all ask here."""

from collections.abc import Callable, Mapping
from functools import partial

from cpu_backend.errors import Refusal
from cpu_backend.host import settings as names
from cpu_backend.host import versions
from cpu_backend.host.machine import Machine
from cpu_backend.host.placement import place
from cpu_backend.host.units import format_bytes

Environ = Mapping[str, str]


def obstacles(machine: Machine, environ: Environ, ranks: int, is_here: bool) -> list[str]:
    """The refusal of each check that fails. Another machine's installation is not known."""
    checks: list[Callable[[], object]] = [
        partial(require_plugin_loaded, environ),
        partial(require_python_frontend, environ),
        *(partial(read, environ) for read in _READERS),
        partial(_require_room, machine, environ, ranks),
        *([versions.require_installed, versions.require_supported_vllm] if is_here else []),
    ]
    found = []
    for check in checks:
        try:
            check()
        except Refusal as refusal:
            found.append(str(refusal))
    return list(dict.fromkeys(found))


def require_valid_values(environ: Environ) -> None:
    for read in _READERS:
        read(environ)


def require_plugin_loaded(environ: Environ) -> None:
    if names.activation(environ) is False:
        raise Refusal(f"{names.ACTIVATION} turns cpu-backend off. Unset it, or set it to 1.")
    if names.PLUGINS in environ and "cpu_backend" not in environ[names.PLUGINS].split(","):
        raise Refusal(
            f"{names.PLUGINS}={environ[names.PLUGINS]!r} keeps vLLM from loading cpu-backend. "
            "Add cpu_backend to it, after a comma and with no space, or unset it."
        )
    require_platform_plugins(environ)


def require_platform_plugins(environ: Environ) -> None:
    if names.skips_plugins(environ):
        raise Refusal(
            f"{names.TARGET_DEVICE}=cpu makes vLLM skip platform plugins, cpu-backend included, "
            "and use a CPU platform that only vLLM's own CPU build can run. Unset "
            f"{names.TARGET_DEVICE}; {names.ACTIVATION}=1 selects cpu-backend on any host."
        )


def require_python_frontend(environ: Environ) -> None:
    if names.forces_rust_frontend(environ):
        raise Refusal(
            "vLLM's Rust frontend would bypass cpu-backend's checks of keys and requests. Unset "
            f"{names.RUST_FRONTEND}."
        )


def _require_room(machine: Machine, environ: Environ, ranks: int) -> None:
    settings = names.read_settings(environ)
    for rank in place(machine, ranks, settings).ranks:
        if rank.memory and (settings.kv_cache_bytes or 0) > rank.memory.available:
            raise Refusal(
                f"{names.KV_CACHE_SPACE} asks for {format_bytes(settings.kv_cache_bytes or 0)} of "
                f"KV cache for each rank, but only {format_bytes(rank.memory.available)} is "
                "available. Lower it, or unset it for an automatic size."
            )


_READERS: tuple[Callable[[Environ], object], ...] = (
    names.activation,
    names.drafts_by_default,
    names.cache_size,
    names.prefix_cache_size,
    names.start_method,
    names.launched_ranks,
    names.read_settings,
)
