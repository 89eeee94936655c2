# fulgurite train recipe=face backbone=iresnet34
defaults: [iresnet18, _self_]

depth: 34
