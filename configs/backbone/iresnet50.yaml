# fulgurite train recipe=face backbone=iresnet50
defaults: [iresnet18, _self_]

depth: 50
