# fulgurite train recipe=face callbacks=early_stopping callbacks.early_stopping.patience=3
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: auto  # auto: in the recipes, the metric that chooses best.ckpt
  mode: auto  # auto: that metric's; else max or min
  patience: 5  # validations in a row without a better value
  min_delta: 0.0
  strict: false  # the recipes check the monitor, and skip a validation that was not finite
