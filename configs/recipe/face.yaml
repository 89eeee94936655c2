# @package _global_
# fulgurite train recipe=face data.root=PATH
defaults:
  - /backbone: iresnet18
  - /margin: cosface
  - /augment: moderate
  - /optimizer: sgd
  - /schedule: linear
  - /trainer: auto
  - /logger: wandb
  - _self_

recipe: face
mirror: true  # false: no image is ever mirrored, in training or when it is embedded
weights: null  # to start from: a run's folder, a model's file or a timm name
init: torch  # of a backbone without weights; arcface_torch: as that starts IResNet and MobileFaceNet
fuse: null  # an IResNet's norms, PReLUs and additions; null: on CUDA, unless compile=true
compile: null  # a backbone that is not fused; null: on CUDA, for runs of 5,000 batches or more
cuda_graphs: null  # null: for a fused backbone
reference_batch: null  # the images a step that optimizer.lr is meant for; it is then scaled to this run's
sum_gradients: false  # true: accumulated batches add up, beyond those that fill reference_batch

preprocess:  # of a model from elsewhere; null: as its file or its family says
  mean: null  # it gets (pixel / 255 − mean) / std
  std: null
  bgr: null

finetune:  # for the part of the backbone that is pretrained
  frozen_epochs: 0
  lr_factor: 1.0  # its rate over optimizer.lr, once it learns
  keep_statistics: false  # true: BatchNorm's stay as they are even then

data:
  root: null  # identity folders, a list or RecordIO; null: the built-in set, with preset=face_demo
  val_root: null
  pairs: null
  bins: null  # a verification .bin, a folder of them or [a.bin,b.bin]; null: those beside data.root
  ijb: null  # an IJB-B or IJB-C folder, with meta/
  query: null  # with gallery: Recall@k and mAP
  gallery: null
  image_size: [112, 112]  # height, width
  fit: stretch  # for images of another shape: crop, pad or stretch
  align: auto  # find and align faces: true, false, or auto for sets of photos, but not of crops or other things
  kind: null  # of the training images, as the run records it: photos, crops or other
  batch_size: 128  # per process
  photos_per_identity: null  # K: batches of batch_size / K identities, which all come equally often
  num_workers: null
  holdout: null  # the share of identities to validate on; null: 0.1, or none with other validation data
  cache_gib: 2.0

dataset:  # in place of data.root: a torch Dataset of (image, label). Add its arguments with +dataset.NAME=
  _target_: null
val_dataset:  # in place of data.val_root; without a class of its own, it is dataset with these arguments changed
  _target_: null

head:
  sharded: null  # each process holds a slice of the centres; null: true under several processes
  sample_rate: 1.0  # the share of the identities in a step, the batch's own among them
  sparse_updates: true  # false: centres outside the sample decay and follow their momentum too
  momentum_dtype: null  # of the centres under SGD; bfloat16 halves its memory; null: as the centres
  warmup_epochs: 0  # over which the margin grows from nothing

verification:
  fars: [1.0e-1, 1.0e-2, 1.0e-3, 1.0e-4]
  max_images: 5000  # whose every pair is scored
  ranks: [1, 5, 10]  # the k of Recall@k
  mistakes: 12  # the pairs or queries in each of eval's pictures of the worst; 0: no such pictures

trainer:
  gradient_clip_val: 5.0  # the backbone's gradient norm; the centres are not clipped
