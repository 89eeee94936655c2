# @package _global_
# fulgurite train preset=ms1mv3 data.root=PATH
# arcface_torch's ms1mv3_r50 for MS1MV3, 93,431 identities, on all GPUs of the machine.
# It was published for 8 GPUs of 128 images. optimizer.lr is scaled to this run's images a step.
defaults:
  - webface4m
  - override /margin: arcface
  - _self_
