# @package _global_
# fulgurite train recipe=wsddn data.root=PATH
# docs/wsddn.md explains these keys, and those of the cscm and refinement groups.
defaults:
  - /backbone: dinov2
  - /cscm: learned
  - /refinement: mist
  - /augment: flip
  - /optimizer: detector
  - /schedule: cosine
  - /trainer: auto
  - /logger: wandb
  - _self_

recipe: wsddn

data:
  root: null  # a folder a class, a CSV of tags, or annotations; null: built-in scenes, with preset=wsddn_demo
  val_root: null
  images: null  # the folder that the annotations' file names start from; null: found beside them
  boxes: null  # drawn boxes for a few training photos: a file or folder in any form that root takes
  train_split: null  # a VOC or COCO split's name; null: the usual ones
  val_split: null
  holdout: 0.2
  group_by: null
  negative_tags: [background, blank, empty, negative, none, nothing]
  difficult_tags: true  # false: a training photo whose objects of a class are all difficult lacks that tag
  limit: null  # photos a split
  proposals: null  # a file or folder; null: found beside the data, or else made
  proposal_order: auto  # auto, xyxy or yxyx
  max_proposals: 2000
  scales: [504]  # shorter sides, of which a training photo gets one each time
  max_side: 1120
  batch_size: 8  # per process
  num_workers: null
  cache_gib: 2.0  # on the device, for a frozen backbone's features and the student's photos

model:
  pooling: align  # or max, as published
  pool_size: 7
  hidden: 1024
  dropout: 0.1
  background: true

solver:
  tag_loss: sum  # or mean, over the classes
  refinement_lr_factor: 1.0  # times optimizer.lr
  bias_lr_factor: 1.0  # times the rate of the layer's weight
  bias_decay: true

student:
  share: 0.75  # of the run's epochs; 0: the first stage alone
  rounds: 3  # times that the photos are labelled
  size: null  # null: 8/9 of the first scale on a GPU, and else 5/9
  views: null  # mosaics a photo and step; null: 2 on a GPU, and else 1
  frozen: null  # its backbone; null: false on a GPU, and else as backbone.frozen
  lr_factor: 5.0  # times optimizer.lr; for its backbone, times backbone.lr_factor too
  nms: 0.5

test:
  scales: null  # null: data.scales
  flip: true
  nms: 0.3
  detections: 100
  eleven_point: true
  monitor: proxy_score  # chooses best.ckpt; or tag_map, or with annotated boxes map or coco_map
  stage: auto  # eval, predict and export: auto, first or student

augment:
  mean: auto  # the backbone's own
  std: auto

schedule:
  warmup_epochs: 0.2

trainer:
  max_epochs: auto  # enough for 1,280 steps on a GPU and else 800, from 16 to 400
  benchmark: false  # sizes vary
  num_sanity_val_steps: 0

propose:
  method: auto  # sam or selective_search; auto: sam, except with backbone=tiny
  name: facebook/sam2.1-hiera-tiny  # on the Hugging Face Hub, or a local folder in its layout
  max_side: null  # that photos are resized to; null: for sam 768 on a GPU and else 384, for the search 320
  points: null  # a side of sam's grid; null: 16 on a GPU, and else 12
