# @package _global_
# fulgurite train recipe=classify
# Chosen when there is no data.root and no other preset: a small net on scikit-learn's digits.
# optimizer.lr = 1e-3 goes with 32 images a step, and is not rescaled for you.
defaults:
  - override /recipe: classify
  - override /backbone: small
  - override /loss: svm
  - override /augment: digits
  - override /optimizer: adamw
  - _self_

cpu_threads: 1  # on a busy machine, threads of so small a net mostly wait for each other

data:
  image_size: [16, 16]

trainer:
  max_epochs: 15
