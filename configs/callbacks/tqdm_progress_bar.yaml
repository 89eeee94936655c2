# fulgurite train recipe=face callbacks=tqdm_progress_bar
tqdm_progress_bar:
  _target_: lightning.pytorch.callbacks.TQDMProgressBar
  refresh_rate: 1
  leave: false
