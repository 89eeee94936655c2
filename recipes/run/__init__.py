"""What every recipe needs around its task: settings, output folder, checkpoints and tracking."""
