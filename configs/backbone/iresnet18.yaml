# fulgurite train recipe=face backbone=iresnet18
_target_: fulgurite.recipes.backbones.IResNet
depth: 18
embedding_size: 512
dropout: 0.0
precision: null  # fp8: train the convolutions in 8 bits, on an H100 or newer
