# @package _global_
# fulgurite train preset=webface4m data.root=PATH
# arcface_torch's wf4m_r50 for WebFace4M, 205,990 identities, on all GPUs of the machine.
# It was published for 8 GPUs of 128 images. optimizer.lr is scaled to this run's images a step.
# ms1mv3, glint360k and webface42m list what they change in this one.
defaults:
  - override /recipe: face
  - override /backbone: iresnet50
  - override /margin: cosface
  - override /augment: flip
  - override /optimizer: sgd
  - override /schedule: linear
  - _self_

init: arcface_torch
reference_batch: 1024
sum_gradients: true

data:
  batch_size: 128
  holdout: 0  # every identity trains

head:
  sparse_updates: false

margin:
  slope: unit

optimizer:
  weight_decay: 5.0e-4

schedule:
  warmup_epochs: 0.0
  decay_after_warmup: true

trainer:
  devices: auto
  max_epochs: 20
