# fulgurite train recipe=face augment=moderate
# For thousands of aligned 112×112 faces.
_target_: fulgurite.Augment
flip: 0.5
degrees: 10.0
max_shift: 4.0  # pixels
max_zoom: 1.09
color_offset: 0.025
color_gain: 0.075
color_ramp: 0.0
elastic_amplitude: 0.0
elastic_radius: 8.0
mean: 0.5
std: 0.5
