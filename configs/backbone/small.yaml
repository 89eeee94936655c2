# fulgurite train recipe=face backbone=small
# A convnet that trains on a CPU.
_target_: fulgurite.recipes.backbones.SmallConvNet
embedding_size: 128
width: 32
