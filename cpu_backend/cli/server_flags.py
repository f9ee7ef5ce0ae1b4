"""The few flags of `vllm serve` that a launcher must understand, without importing vLLM."""

from collections.abc import Sequence

from cpu_backend.errors import Refusal
from cpu_backend.host import config_file

_DEFAULT_PORT = 8000
_SECRET_FLAGS = ("--api-k", "--hf-t")  # The shortest forms of --api-key and --hf-token.
# For each flag: its one-dash form, and the shortest abbreviation that vLLM accepts.
SPELLINGS = {
    "--tensor-parallel-size": ("-tp", "--te"),
    "--pipeline-parallel-size": ("-pp", "--pi"),
    "--data-parallel-size": ("-dp", "--data-parallel-size"),
    "--data-parallel-size-local": ("-dpl", "--data-parallel-size-"),
    "--data-parallel-rank": ("-dpn", "--data-parallel-ra"),
    "--nnodes": ("-n", "--nn"),
    "--port": (None, "--por"),
    "--seed": (None, "--see"),
    "--uds": (None, "--ud"),
}


def spells(word: str, flag: str) -> bool:
    name, (short, shortest) = word.partition("=")[0].replace("_", "-"), SPELLINGS[flag]
    return name == short or (name.startswith(shortest) and flag.startswith(name))


def _take(words: Sequence[str], flag: str) -> tuple[int | None, list[str]]:
    """The value of a numeric flag, and the other words."""
    value, rest = None, []
    remaining = iter(words)
    for word in remaining:
        if not spells(word, flag):
            rest.append(word)
            continue
        name, equals, text = word.partition("=")
        text = text if equals else next(remaining, "")
        try:
            value = int(text)
        except ValueError:
            raise Refusal(f"{name} is followed by {text!r}. Give it a whole number.") from None
    return value, rest


def configured(words: Sequence[str]) -> list[str]:
    """Those of these flags that the file of vLLM's --config sets."""
    path, _ = config_file.extract(words)
    options = {} if path is None else config_file.read(path)
    ours = (name for name in options if any(spells(name, flag) for flag in SPELLINGS))
    return [f"{name}={options[name]}" for name in ours]


def local_ranks(words: Sequence[str]) -> int:
    """How many of the server's ranks run on this machine."""

    def size(flag: str) -> int | None:
        return _take(words, flag)[0]

    tensor, pipeline = size("--tensor-parallel-size") or 1, size("--pipeline-parallel-size") or 1
    local, is_external = (
        size("--data-parallel-size-local"),
        size("--data-parallel-rank") is not None,
    )
    replicas = 1 if is_external else local or size("--data-parallel-size") or 1
    hosts = 1 if local and local > 1 else size("--nnodes") or 1
    return max(tensor * pipeline * replicas // hosts, 1)


def number_replicas(words: list[str], from_file: list[str], count: int) -> list[list[str]]:
    """Each replica's flags. They count up from the port, and from the seed if one is given."""
    if count == 1:
        return [words]
    if any(spells(word, "--uds") for word in (*from_file, *words)):
        raise Refusal(f"{count} replicas cannot share one --uds socket. Use --port instead.")
    port = _take([*from_file, *words], "--port")[0] or _DEFAULT_PORT
    seed = _take([*from_file, *words], "--seed")[0]
    rest = _take(_take(words, "--port")[1], "--seed")[1]

    def own_flags(index: int) -> list[str]:
        seeded = [] if seed is None else ["--seed", str((seed + index) % 2**32)]
        return [*rest, *seeded, "--port", str(port + index)]

    return [own_flags(index) for index in range(count)]


def without_secrets(words: Sequence[str]) -> list[str]:
    """The words as a log or a report may show them."""
    shown, is_secret = [], False
    for word in words:
        if word.startswith("-"):
            name, equals, _ = word.partition("=")
            is_secret = name.replace("_", "-").startswith(_SECRET_FLAGS)
            shown.append(f"{name}=***" if is_secret and equals else word)
        else:
            shown.append("***" if is_secret else word)
    return shown
