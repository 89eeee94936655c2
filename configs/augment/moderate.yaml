# fulgurite train recipe=face augment=moderate
# For thousands of aligned 112×112 faces.
defaults: [none, _self_]

flip: 0.5
degrees: 10.0
max_shift: 4.0  # pixels
max_zoom: 1.09
color_offset: 0.025
color_gain: 0.075
