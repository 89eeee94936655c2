# fulgurite train recipe=face logger=tensorboard
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: .  # in the recipes, relative to output_dir
name: tensorboard
default_hp_metric: false
