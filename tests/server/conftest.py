import pytest


@pytest.fixture(scope="session")
def parse():
    """Parses a command line as the `vllm` command does, with a parser for each subcommand."""
    from vllm.entrypoints.cli.run_batch import RunBatchSubcommand
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    subparsers = parser.add_subparsers(dest="subparser")
    for command in (ServeSubcommand(), RunBatchSubcommand()):
        command.subparser_init(subparsers)
    return lambda *words: parser.parse_args([str(word) for word in words])
