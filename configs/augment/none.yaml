# fulgurite train recipe=face augment=none
# Only normalises.
_target_: fulgurite.Augment
flip: 0.0
degrees: 0.0
max_shift: 0.0  # pixels
max_zoom: 1.0
color_offset: 0.0
color_gain: 0.0
color_ramp: 0.0
elastic_amplitude: 0.0
elastic_radius: 8.0
mean: 0.5
std: 0.5
