# fulgurite train recipe=face
defaults:
  - _self_
  - recipe: null
  - callbacks: null
  - preset: null

output_dir: null  # null: a new folder under outputs/
seed: 0
cpu_threads: null  # null: torch's default
checkpoint_minutes: 15  # train: the longest time between checkpoints; null: no timer
ddp_timeout_minutes: 30  # train and eval: how long a rank waits for another, unless that is reading the data
callbacks: {}  # train and eval: further Lightning callbacks, by name
resume: null  # train: a run folder or .ckpt file to continue
checkpoint: null  # eval, predict and export: a run folder, a model's file, sface or a timm name
