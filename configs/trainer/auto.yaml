# fulgurite train recipe=face trainer=auto
# One GPU if there is one, else the CPU. Any other argument of Lightning's Trainer: +trainer.NAME=VALUE.
_target_: lightning.Trainer
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: null  # null: the recipes use bf16-mixed on CUDA (16-mixed before Ampere), else 32-true
benchmark: true
deterministic: false
sync_batchnorm: false
max_epochs: 20
max_steps: -1
max_time: null
accumulate_grad_batches: 1
gradient_clip_val: null
check_val_every_n_epoch: 1
val_check_interval: null
num_sanity_val_steps: -1  # all of the validation set: the untrained metrics
limit_train_batches: null
limit_val_batches: null
log_every_n_steps: 20
enable_progress_bar: true
enable_model_summary: false
fast_dev_run: false
detect_anomaly: false
profiler: null
