# fulgurite train recipe=face augment=strong
# Twice moderate, for loosely aligned images.
defaults: [none, _self_]

flip: 0.5
degrees: 20.0
max_shift: 8.0  # pixels
max_zoom: 1.2
color_offset: 0.05
color_gain: 0.15
