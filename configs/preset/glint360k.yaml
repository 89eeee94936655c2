# @package _global_
# fulgurite train preset=glint360k data.root=PATH
# arcface_torch's glint360k_r50 for Glint360K, 360,232 identities, on all GPUs of the machine.
# It was published for 8 GPUs of 128 images. optimizer.lr is scaled to this run's images a step.
defaults: [webface4m, _self_]

optimizer:
  weight_decay: 1.0e-4
