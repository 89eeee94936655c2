# fulgurite train recipe=face backbone=iresnet200
_target_: fulgurite.recipes.backbones.IResNet
depth: 200
embedding_size: 512
dropout: 0.0
