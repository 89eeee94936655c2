# fulgurite train recipe=face backbone=iresnet100
_target_: fulgurite.recipes.backbones.IResNet
depth: 100
embedding_size: 512
dropout: 0.0
