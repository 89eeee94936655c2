# @package _global_
# fulgurite train recipe=wsddn preset=voc07_vgg16 data.root=PATH
# OICR's published setting (41.2 mAP on VOC2007 test). It has NOT been reproduced with this code.
# docs/wsddn.md lists what differs from the authors' code.
# optimizer.lr = 1e-3 and the 70,000 steps go with 2 photos a step over all processes, and are not rescaled.
defaults:
  - override /recipe: wsddn
  - override /backbone: vgg16
  - override /cscm: none
  - override /refinement: oicr
  - override /optimizer: sgd
  - override /schedule: step
  - _self_

data:
  train_split: trainval
  val_split: test
  difficult_tags: false
  max_proposals: 10000  # OICR takes all that selective search gives
  scales: [480, 576, 688, 864, 1200]
  max_side: 2000
  batch_size: 2

model:
  pooling: max
  dropout: 0.5
  background: false

refinement:
  start_batch: 0
  guided: false
  balanced: false
  regression: 0.0
  weight: 1.0

solver:
  tag_loss: mean
  refinement_lr_factor: 10.0
  bias_lr_factor: 2.0
  bias_decay: false

student:
  share: 0.0

propose:
  method: selective_search

optimizer:
  lr: 1.0e-3

schedule:
  warmup_epochs: 0.0

trainer:
  max_epochs: -1
  max_steps: 70000
  check_val_every_n_epoch: 1000  # only at the end, so that the test set chooses no checkpoint
