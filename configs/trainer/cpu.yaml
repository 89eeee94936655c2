# fulgurite train recipe=face trainer=cpu
defaults: [auto, _self_]

accelerator: cpu
