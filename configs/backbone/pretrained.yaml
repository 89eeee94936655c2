# fulgurite train recipe=classify data.root=PATH backbone=pretrained backbone.name=convnext_tiny
# A timm model with its published weights, which are downloaded once.
defaults: [timm, _self_]

pretrained: true
