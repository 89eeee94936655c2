# fulgurite train recipe=face logger=wandb logger.offline=false
_target_: lightning.pytorch.loggers.WandbLogger
save_dir: .  # in the recipes, relative to output_dir
offline: true
project: fulgurite
entity: null
group: ${oc.env:WANDB_RUN_GROUP,null}  # under -m, the name of the sweep's folder
name: null  # null: the recipes name it after output_dir
tags: null
