# fulgurite train recipe=face optimizer=adamw
_target_: torch.optim.AdamW
_partial_: true
lr: 1.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.1
fused: null  # null: the recipes fuse it on CUDA
