# fulgurite train recipe=face backbone=iresnet100
defaults: [iresnet18, _self_]

depth: 100
