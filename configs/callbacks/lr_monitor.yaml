# fulgurite train recipe=face callbacks=lr_monitor
lr_monitor:
  _target_: lightning.pytorch.callbacks.LearningRateMonitor
  logging_interval: step
  log_momentum: false
  log_weight_decay: false
