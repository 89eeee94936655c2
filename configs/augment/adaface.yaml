# fulgurite train recipe=face augment=adaface
# AdaFace's, for recognising poor images: each of cropping, low resolution and jitter on a fifth of them.
defaults: [none, _self_]

flip: 0.5
crop_pad: 0.2
low_resolution: 0.2
brightness: 0.5
contrast: 0.5
saturation: 0.5
jitter_probability: 0.2
