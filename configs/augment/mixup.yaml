# fulgurite train recipe=face augment=mixup
# moderate, with colour jitter and mixup: for training from scratch on a few photos of each person.
defaults: [none, _self_]

flip: 0.5
degrees: 10.0
max_shift: 4.0  # pixels
max_zoom: 1.09
color_offset: 0.025
color_gain: 0.075
brightness: 0.35
contrast: 0.35
saturation: 0.35
mixup: 0.2
