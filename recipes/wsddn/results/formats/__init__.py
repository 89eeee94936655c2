"""Write photos and their boxes in the forms that other programs read."""
