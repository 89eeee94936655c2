# fulgurite train recipe=face optimizer=sgd
_target_: torch.optim.SGD
_partial_: true
lr: 0.1
momentum: 0.9
weight_decay: 5.0e-4
nesterov: false
fused: null  # null: the recipes fuse it on CUDA
