"""A command's options, from its function's signature and docstring."""

import inspect
from argparse import SUPPRESS
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, get_args, get_origin

from docstring_parser import parse
from jsonargparse import ArgumentParser

from yolomods.errors import UserError, unknown_name
from yolomods.version import CONFIG_VERSION


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message)


def parse_options(command: Callable[..., Any], arguments: Sequence[str]) -> dict[str, Any]:
    """The options that the arguments, or the file after `--config`, name. Lists are separated by spaces."""
    documented = parse(inspect.getdoc(command) or "")
    helps = {each.arg_name: " ".join((each.description or "").split()) for each in documented.params}
    parser = _Parser(
        prog=f"yolomods {command.__name__}",
        usage="%(prog)s [options]",
        description=documented.short_description,
        print_config=None,
        allow_abbrev=False,
    )
    parser.add_argument("--config", action="config", help="A YAML file of options. Options after it replace its own.")
    parser.add_argument("--format-version", type=int, default=CONFIG_VERSION, help=SUPPRESS)
    parameters = inspect.signature(command).parameters
    flags = {name: f"--{name.replace('_', '-')}" for name in parameters}
    for name, parameter in parameters.items():
        # The first member of a union is the one that the command line reads.
        kind = parameter.annotation
        kind = kind if get_origin(kind) is list else next(iter(get_args(kind)), kind)
        many: dict[str, Any] = {"nargs": "+", "type": str} if get_origin(kind) is list else {"type": kind}
        default = SUPPRESS if parameter.default in (None, parameter.empty) else parameter.default
        parser.add_argument(flags[name], default=default, help=helps[name], metavar=name.upper(), **many)
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag.startswith("--") and flag not in ("--help", "--config", *flags.values()):
            raise unknown_name("option", flag, flags.values())

    options = parser.parse_args(list(arguments)).as_dict()
    if options["format_version"] > CONFIG_VERSION:
        raise UserError("The config comes from a newer release of yolomods. Upgrade to read it.")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and options.get(name) is None:
            raise UserError(f"{command.__name__} needs {flags[name]}. {helps[name]}")
    return {name: options[name] for name in parameters if options.get(name) is not None}
