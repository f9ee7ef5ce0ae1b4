"""vLLM's two entry points. Importing this package loads neither torch nor vLLM."""


def platform_plugin() -> str | None:
    """Name our platform class, or None where vLLM should use another platform."""
    from cpu_backend.plugin import activation

    return activation.PLATFORM if activation.wanted() else None


def general_plugin() -> None:
    """Make our registrations. vLLM calls this in every process, whatever the platform."""
    from cpu_backend.plugin import activation

    if activation.confirm():
        from cpu_backend.plugin import compat, quantization

        compat.install()
        quantization.register()
