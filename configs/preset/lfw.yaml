# @package _global_
# fulgurite train recipe=face preset=lfw data.root=PATH
# IResNet-18 from scratch on about 10,000 aligned faces.
# optimizer.lr = 0.1 goes with 256 images a step over all processes, and is not rescaled for you: multiply
# it by data.batch_size × processes / 256. Warm-up and decay count epochs, so they follow the batch size.
defaults:
  - override /recipe: face
  - override /backbone: iresnet18
  - override /margin: cosface_mild
  - override /augment: mixup
  - override /optimizer: sgd
  - override /schedule: linear
  - _self_

data:
  batch_size: 256

optimizer:
  weight_decay: 5.0e-3

trainer:
  max_epochs: 80
  check_val_every_n_epoch: 20
