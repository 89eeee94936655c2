# fulgurite train recipe=face backbone=irnet backbone.depth=18
# AdaFace's and CVLface's network.
_target_: fulgurite.recipes.backbones.IRNet
depth: 50  # 18, 34, 50 or 100
embedding_size: 512
dropout: 0.4
