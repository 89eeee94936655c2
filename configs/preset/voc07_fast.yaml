# @package _global_
# fulgurite train recipe=wsddn preset=voc07_fast data.root=PATH
# The recipe's defaults on the tags of VOC2007's train, measured on its val.
# optimizer.lr = 2e-4 goes with 8 photos a step over all processes, and is not rescaled for you.
defaults:
  - override /recipe: wsddn
  - override /backbone: dinov2
  - _self_

data:
  train_split: train
  val_split: val
  cache_gib: 32.0  # lower it on a smaller GPU: what does not fit is computed again
