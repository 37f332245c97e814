"""The `temporal-once` command."""

import click

from temporal_once.cli.app import demo, init
from temporal_once.cli.inbox import inbox


@click.group(
    "temporal-once",
    commands=[inbox, demo, init],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="temporal-once")
def main() -> None:
    """See and settle the operations that temporal-once guards."""
