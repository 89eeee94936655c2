# fulgurite train recipe=face backbone=iresnet50
_target_: fulgurite.recipes.backbones.IResNet
depth: 50
embedding_size: 512
dropout: 0.0
