"""The face recipe's commands besides ``train`` and ``eval``: check, predict, export and pack."""
