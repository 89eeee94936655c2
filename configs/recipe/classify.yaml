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

finetune:  # of a pretrained timm backbone
  probe: true  # the head starts from a linear probe on the frozen features
  frozen_epochs: 0
  lr_factor: 0.2  # the backbone's rate over optimizer.lr
  keep_statistics: true  # BatchNorm's stay as they are

data:
  root: null  # a folder for each class, a list or a table of tags; null: the built-in digits, with preset=classify_demo
  val_root: null
  image_size: [224, 224]  # height, width
  fit: crop  # for images of another shape: crop, pad or stretch
  oversample: 1.143  # with augment.crop_area, images are decoded this much larger: 256 for 224
  batch_size: 32  # per process
  num_workers: null
  decode: auto  # of training images. device: cropped from the whole photo; workers: fitted first; auto: device for JPEGs on a GPU
  holdout: 0.2
  multi_label: null  # whether an image has any number of labels; null: as the data has it
  balance: null  # sampling: all classes come equally often; weights: they weigh equally in the loss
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
  max_epochs: auto  # 20, or for a small set as many as make 200 steps
  gradient_clip_val: 5.0  # the backbone's gradient norm; the head is not clipped
