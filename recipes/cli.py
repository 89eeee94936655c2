"""The ``fulgurite`` command. torch is imported only once there is work for it, so help comes at once."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from omegaconf import OmegaConf

from .commands.dispatch import carry_out, quick_first_import
from .commands.help import epilog, summaries
from .commands.multirun import Sweep
from .config import overrides, planning
from .errors import Stopped, UserError
from .system import signals
from .training.distributed import launch


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot spell must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parser = _parser()
    except UserError as error:  # of the installed recipes
        _say(f"error: {error}")
        return 1
    arguments, rest = parser.parse_known_args(argv)  # lets overrides stand on both sides of a flag
    if arguments.command is None:
        parser.print_help()
        if rest:
            _say(f"\nerror: {rest[0]} is not a command. Start with one of: {', '.join(summaries())}.")
        return 2 if rest else 0
    launch.follow_first_rank()
    with signals.handled():
        try:
            return _run(arguments, rest)
        except Stopped as stop:
            if stop.message:
                _say(stop.message)
            return stop.status
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if signals.has_raised():
                return 128 + signals.received()
            if not isinstance(error, UserError):
                raise
            if not launch.report_to_first_rank(str(error)):
                _say(f"error: {error}")
            return 1


def _say(words: str) -> None:
    with suppress(OSError):  # the log may be on the disk that is full
        print(words, file=sys.stderr, flush=True)


def _run(arguments: argparse.Namespace, rest: Sequence[str]) -> int:
    typed = overrides.parse([*arguments.overrides, *rest], multirun=arguments.multirun)
    sweep = Sweep(arguments.command, typed) if arguments.multirun else None
    plans = [_plan(arguments.command, job) for job in (sweep.jobs if sweep else [typed])]
    if arguments.cfg:
        print(*(OmegaConf.to_yaml(plan.config) for plan in plans), sep="---\n", end="")
        return 0
    for plan in plans:
        plan.require_complete()
    if sweep:
        return sweep.run(plans)
    carry_out(plans[0])
    return 0


def _plan(command: str, job: Sequence[str]) -> planning.Plan:
    with quick_first_import():  # reading a checkpoint imports Lightning
        return planning.plan(command, job)


def _version() -> str:
    try:
        return metadata.version("fulgurite")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fulgurite",
        description="Train and measure models on fused Triton ops. Settings are Hydra overrides: KEY=VALUE.",
        epilog=epilog("train"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fulgurite {_version()}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, summary in summaries().items():
        command = commands.add_parser(
            name,
            help=summary.replace("%", "%%"),  # argparse formats it
            description=summary,
            epilog=epilog(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument(
            "overrides", nargs="*", metavar="KEY=VALUE", help="a setting or a group's option"
        )
        command.add_argument(
            "-m",
            "--multirun",
            action="store_true",
            help="run a job for each combination of KEY=A,B values; takes hydra/launcher= and hydra/sweeper=",
        )
        command.add_argument("-c", "--cfg", choices=["job"], help="print the settings and run nothing")
    return parser


if __name__ == "__main__":
    sys.exit(main())
