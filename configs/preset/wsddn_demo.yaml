# @package _global_
# fulgurite train recipe=wsddn
# Chosen when there is no data.root and no other preset: a tiny net on generated scenes.
# optimizer.lr = 5e-3 goes with 8 scenes a step, and is not rescaled for you.
defaults:
  - override /recipe: wsddn
  - override /backbone: tiny
  - _self_

cpu_threads: 1  # on a busy machine, threads of so small a net mostly wait for each other

data:
  scales: [64]
  num_workers: 0

model:
  pool_size: 4
  hidden: 64
  dropout: 0.0

cscm:
  start_batch: 30
  context_scale: 1.8
  map_size: 64
  lr_factor: 3.0

refinement:
  start_batch: 30

student:
  share: 0.7
  lr_factor: 1.0

optimizer:
  lr: 5.0e-3

trainer:
  max_epochs: 10
  check_val_every_n_epoch: 3
  num_sanity_val_steps: -1
