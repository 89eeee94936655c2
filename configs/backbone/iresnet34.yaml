# fulgurite train recipe=face backbone=iresnet34
_target_: fulgurite.recipes.backbones.IResNet
depth: 34
embedding_size: 512
dropout: 0.0
