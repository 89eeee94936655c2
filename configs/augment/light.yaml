# fulgurite train recipe=face augment=light
# Half of moderate.
_target_: fulgurite.Augment
flip: 0.5
degrees: 5.0
max_shift: 2.0  # pixels
max_zoom: 1.045
color_offset: 0.0125
color_gain: 0.04
color_ramp: 0.0
elastic_amplitude: 0.0
elastic_radius: 8.0
mean: 0.5
std: 0.5
