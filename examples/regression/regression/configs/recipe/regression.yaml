# @package _global_
# fulgurite train recipe=regression data.root=table.csv
defaults:
  - /optimizer: adamw
  - /schedule: cosine
  - /trainer: auto
  - /logger: wandb
  - _self_

recipe: regression
hidden: 32

data:
  root: ???  # a CSV of numbers, under one line of titles
  batch_size: 32
  num_workers: 0

loss:
  _target_: fulgurite.SmoothL1Loss
  beta: 1.0

optimizer:
  lr: 1.0e-2
