# @package _global_
# fulgurite train preset=webface42m data.root=PATH
# arcface_torch's wf42m_pfc02_32gpus_r50_bs4k for WebFace42M, 2,059,906 identities, on all GPUs of the machine.
# It was published for 32 GPUs of 128 images. optimizer.lr is scaled to this run's images a step.
defaults:
  - override /recipe: face
  - override /backbone: iresnet50
  - override /margin: cosface
  - override /augment: flip
  - override /optimizer: sgd
  - override /schedule: linear
  - _self_

init: arcface_torch
reference_batch: 4096
sum_gradients: true

data:
  batch_size: 128
  holdout: 0  # every identity trains

head:
  sample_rate: 0.2
  sparse_updates: false

margin:
  slope: unit

optimizer:
  lr: 0.4
  weight_decay: 5.0e-4

schedule:
  warmup_epochs: 2.0
  decay_after_warmup: true

trainer:
  devices: auto
  max_epochs: 20
