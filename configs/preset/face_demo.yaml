# @package _global_
# fulgurite train recipe=face
# Chosen when there is no data.root and no other preset: a small net on the generated faces.
# optimizer.lr = 0.1 goes with 64 images a step: multiply it by data.batch_size × processes / 64.
defaults:
  - override /recipe: face
  - override /backbone: small
  - override /augment: light
  - _self_

cpu_threads: 1  # on a busy machine, threads of so small a net mostly wait for each other

data:
  image_size: [32, 32]
  batch_size: 64

margin:
  scale: 16.0

trainer:
  max_epochs: 6
