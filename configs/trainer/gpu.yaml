# fulgurite train recipe=face trainer=gpu
defaults: [auto, _self_]

accelerator: gpu
