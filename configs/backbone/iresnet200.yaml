# fulgurite train recipe=face backbone=iresnet200
defaults: [iresnet18, _self_]

depth: 200
