"""The recipe's settings and commands. This module is loaded for ``--help``, so it imports no torch."""

from dataclasses import dataclass

from fulgurite.recipes import Command, Component, PredictSettings, RecipeSettings, RecipeSpec, setting


@dataclass
class RegressionSettings(RecipeSettings):
    """The keys of ``configs/recipe/regression.yaml``, beyond those that every recipe has."""

    hidden: int = setting(at_least=1, fixed=True)
    loss: Component = setting()


SPEC = RecipeSpec(
    name="regression",
    settings=RegressionSettings,
    build="regression.recipe:assemble",
    configs="regression.configs",
    commands={"predict": Command("regression.recipe:predict", PredictSettings, takes_checkpoint=True)},
    help={"train": "fulgurite train recipe=regression data.root=table.csv\n\nhidden  loss.beta"},
)
