# @package _global_
# fulgurite train recipe=classify data.root=PATH
defaults:
  - /backbone: pretrained
  - /loss: cross_entropy
  - /margin: cosface
  - /augment: photo
  - /optimizer: finetune
  - /schedule: cosine
  - /trainer: auto
  - /logger: wandb
  - _self_

recipe: classify

data:
  root: null  # a folder for each class; null: the built-in digits, with preset=classify_demo
  val_root: null
  image_size: [224, 224]  # height, width
  fit: crop  # for images of another shape: crop, pad or stretch
  oversample: 1.143  # with augment.crop_area, images are decoded this much larger: 256 for 224
  batch_size: 32  # per process
  num_workers: null
  holdout: 0.2
  cache_gib: 2.0

dataset:  # in place of data.root: a torch Dataset of (image, label). Add its arguments with +dataset.NAME=
  _target_: null
val_dataset:  # in place of data.val_root; without a class of its own, it is dataset with these arguments changed
  _target_: null

augment:
  mean: auto  # the backbone's own
  std: auto

margin:  # for loss=margin
  scale: 16.0

trainer:
  gradient_clip_val: 5.0  # the backbone's gradient norm; the head is not clipped
