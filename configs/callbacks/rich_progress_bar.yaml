# fulgurite train recipe=face callbacks=rich_progress_bar
# Needs the package rich.
rich_progress_bar:
  _target_: lightning.pytorch.callbacks.RichProgressBar
  leave: false
