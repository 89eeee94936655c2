"""The commands that each recipe carries out in its own way."""

from importlib import import_module
from importlib.util import find_spec

from ..config.planning import Plan
from ..errors import UserError
from .runner import threads


def hand_to_recipe(plan: Plan) -> None:
    """Call the function of the command's name, in the recipe's module of that name."""
    module = f"..{plan.config['recipe']}.{plan.command}"
    if find_spec(module, __package__) is None:
        raise UserError(
            f"recipe={plan.config['recipe']} has no {plan.command} command.\n"
            f"See: fulgurite {plan.command} --help"
        )
    with threads(plan.config["cpu_threads"]):
        getattr(import_module(module, __package__), plan.command)(plan)
