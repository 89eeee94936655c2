# fulgurite train recipe=face augment=light
# Half of moderate.
defaults: [none, _self_]

flip: 0.5
degrees: 5.0
max_shift: 2.0  # pixels
max_zoom: 1.045
color_offset: 0.0125
color_gain: 0.04
