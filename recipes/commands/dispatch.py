"""Carry out one job: ``train`` and ``eval`` here, and any other command as its recipe's spec says."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

from ..config.planning import Plan
from ..errors import UserError
from ..system import out_of_memory


def carry_out(plan: Plan) -> None:
    """Running out of memory or disk space is the user's to cure."""
    try:
        with quick_first_import():
            from .runner import run, threads

        if plan.command in ("train", "eval"):
            run(plan)
        else:
            with threads(plan.config["cpu_threads"]):
                resolve_name(plan.spec.commands[plan.command].run)(plan)
    except UserError:
        raise
    except Exception as error:
        if words := out_of_memory.explain(error, plan.memory_advice):
            raise UserError(words) from error
        raise


@contextmanager
def quick_first_import() -> Iterator[None]:
    """Keep the garbage collector away from what torch and Lightning load, which stays to the end."""
    if "lightning" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if "lightning" in sys.modules:  # else it would keep the garbage of a sweep's many plans
            gc.freeze()
        gc.enable()
