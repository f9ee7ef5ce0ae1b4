"""vLLM's two entry points. Importing this package loads neither torch nor vLLM."""


def platform_plugin() -> str | None:
    """Name our platform class, or None where vLLM should use another platform."""
    from cpu_backend.plugin import entry

    return entry.PLATFORM if entry.wanted() else None


def general_plugin() -> None:
    """Make our registrations. vLLM calls this in every process, whatever the platform."""
    from cpu_backend.plugin import entry

    if entry.confirm():
        from cpu_backend.plugin import models
        from cpu_backend.plugin.compat import patches
        from cpu_backend.plugin.config import draft
        from cpu_backend.plugin.quantization import methods

        patches.install(patches.ENGINE)
        methods.register()
        models.register()
        draft.register()
