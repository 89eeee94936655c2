# fulgurite train recipe=face backbone=timm backbone.name=convnext_tiny
_target_: fulgurite.recipes.backbones.TimmEmbedder
name: resnet18  # any name in timm.list_models()
embedding_size: 512
pretrained: false  # true downloads weights; for recipe=face, add augment.mean=auto augment.std=auto then
