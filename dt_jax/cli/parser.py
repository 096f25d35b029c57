"""What the commands share: their flags, and the files that those name."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

from dt_jax.common.errors import UserError
from dt_jax.runtime.plugin_loader import import_by_name

_PREFIX = "--config."


class _ImportAction(argparse.Action):
    """An action and not a type, whose error argparse would replace with its own."""

    def __call__(self, parser: Any, namespace: Any, name: Any, option_string: Any = None) -> None:
        import_by_name(name)


class CommandParser(argparse.ArgumentParser):
    """Raises `UserError` for an invalid flag, and accepts no abbreviations."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            f"dt-jax {command}".strip(),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument(
            "--import",
            action=_ImportAction,
            dest="imported",
            metavar="FILE.py|MODULE",
            help="first run this, to register your own method or environment",
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def check_section(self, section: str, changes: Iterable[str]) -> None:
        """Raises `UserError` for a config key outside `section`."""
        if not all(key.startswith(f"{section}.") for key in changes):
            self.error(f"of the config, only --config.{section}.KEY can be changed here")


def split_config_flags(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """Separates `--config.KEY=VALUE` and `--config.KEY VALUE` from the other arguments."""
    changes, others, remaining = {}, [], iter(arguments)
    for argument in remaining:
        if not argument.startswith(_PREFIX):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix(_PREFIX).partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
        changes[key] = value
    return changes, others
