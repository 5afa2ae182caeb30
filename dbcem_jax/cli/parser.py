"""The command's flags. Those of `train` follow from the selected algorithm's settings."""

import argparse
import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from dbcem_jax.cli import analyze, listing, options, train
from dbcem_jax.cli.config_file import read_config_file
from dbcem_jax.config.fields import Setting, format_flag, format_value, get_settings
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.registry import DEFAULT_ALGORITHM, AlgorithmSpec, get_algorithm_spec


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Values stay text, and flags that are not given stay absent."""
    parser = _Parser(prog="dbcem", description="Evolutionary reinforcement learning in pure JAX.")
    version = importlib.metadata.version("dbcem-jax")
    parser.add_argument("--version", action="version", version=version)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str,
        command_fn: Callable[..., None],
        *owners: type,
        output: str = "",
        nargs: Any = None,
    ) -> argparse.ArgumentParser:
        summary = command_fn.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        subparser.set_defaults(command_fn=command_fn)
        if name not in ("train", "sweep", "list"):
            subparser.add_argument(
                "directories" if nargs else "directory", nargs=nargs, metavar="DIR"
            )
        if output:
            subparser.add_argument("--output", required=True, metavar=output)
        _add_flags(subparser, get_settings(*owners), show_defaults=True)
        return subparser

    trainers = {
        "train": add_command("train", train.run_train, *train.OPTION_TYPES, options.HostOptions),
        "sweep": add_command("sweep", train.run_sweep, *train.OPTION_TYPES),
    }
    for trainer in trainers.values():
        trainer.add_argument("--config", metavar="FILE.toml", help="settings by name; flags win")
    grid_help = "a setting and its values, such as discount=0.99,0.995; repeat it for each setting"
    trainers["sweep"].add_argument(
        "--grid", action="extend", nargs="+", default=[], metavar="NAME=VALUES", help=grid_help
    )
    add_command("resume", train.run_resume, options.ResumeOptions, options.HostOptions)
    eval_parser = add_command("eval", analyze.run_eval, options.EvalOptions)
    add_command("export", analyze.run_export, options.ExportOptions, output="FILE.onnx")
    add_command("video", analyze.run_video, options.VideoOptions, output="FILE.mp4|FILE.gif")
    add_command("plot", analyze.run_plot, options.PlotOptions, output="FILE.png", nargs="+")
    compare_parser = add_command("compare", analyze.run_compare, nargs="+")
    add_command(
        "diagnose", analyze.run_diagnose, options.DiagnoseOptions, output="FILE.png", nargs="+"
    )
    list_parser = add_command("list", listing.run_list)
    list_parser.add_argument("algo", nargs="?", metavar="ALGO", help="show its settings")
    formats = compare_parser.add_mutually_exclusive_group()
    formats.add_argument("--markdown", action="store_true", help="print Markdown")
    for group in (eval_parser, formats):
        group.add_argument("--json", action="store_true", help="print JSON")

    if not arguments or arguments[0].startswith("-"):
        return parser.parse_args(arguments)
    if arguments[0] not in subparsers.choices:
        raise make_unknown_name_error("command", arguments[0], subparsers.choices)
    subparser, is_trainer = subparsers.choices[arguments[0]], arguments[0] in trainers
    spec = _add_algorithm_flags(subparser, arguments[1:]) if is_trainer else None
    _reject_unknown_flags(subparser, arguments, spec)
    trainers["train"].usage = "%(prog)s --env ENV [options] [settings]"
    trainers["sweep"].usage = "%(prog)s --env ENV --grid NAME=VALUES [options] [settings]"
    return parser.parse_args(arguments)


def _add_algorithm_flags(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> AlgorithmSpec:
    selector = _Parser(prog=parser.prog, add_help=False, allow_abbrev=False)
    selector.add_argument("--algo")
    selector.add_argument("--config")
    selected = selector.parse_known_args(arguments)[0]
    file_values = read_config_file(selected.config) if selected.config else {}
    spec = get_algorithm_spec(str(selected.algo or file_values.get("algo", DEFAULT_ALGORITHM)))
    for name in spec.settings.keys() & {
        *get_settings(*train.OPTION_TYPES, options.HostOptions),
        "grid",
        "config",
        "help",
    }:
        raise InputError(f"the setting {name} of {spec.name} hides a flag of train. Rename it.")
    description = f"`dbcem list {spec.name}` shows their values. With --algo, this lists another's."
    group = parser.add_argument_group(f"settings of {spec.name}", description)
    _add_flags(group, spec.settings, show_defaults=False)
    parser.set_defaults(spec=spec, file_values=file_values)
    return spec


def _reject_unknown_flags(
    parser: argparse.ArgumentParser, arguments: Sequence[str], spec: AlgorithmSpec | None
) -> None:
    flags = ["--help", *re.findall(r"--[\w-]+", parser.format_usage())]
    for argument in arguments[: arguments.index("--")] if "--" in arguments else arguments:
        flag = argument.partition("=")[0]
        if flag.startswith("--") and flag not in flags:
            if spec and (
                hint := spec.explain_unknown_setting(flag[2:].replace("-", "_"), format_flag)
            ):
                raise InputError(hint)
            raise make_unknown_name_error("flag", flag, flags)


def _add_flags(parser: Any, settings: Mapping[str, Setting], show_defaults: bool) -> None:
    for setting in settings.values():
        metavar = "|".join(setting.choices) or ("N" if setting.item_type is int else "VALUE")
        shape: dict[str, Any] = {"metavar": metavar, "nargs": "+" if setting.is_tuple else None}
        if setting.item_type is bool:
            shape = {"metavar": "true|false", "nargs": "?", "const": "true"}
        text = setting.description
        if show_defaults and setting.default and "default" not in text:
            text += f" (default: {format_value(setting.default)})"
        help_text = text.replace("%", "%%")
        parser.add_argument(setting.flag, default=argparse.SUPPRESS, help=help_text, **shape)
