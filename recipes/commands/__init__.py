"""The commands that all recipes have, and the way from a command line to a recipe's own."""
