# fulgurite train recipe=face augment=strong
# Twice moderate, for loosely aligned images.
_target_: fulgurite.Augment
flip: 0.5
degrees: 20.0
max_shift: 8.0  # pixels
max_zoom: 1.2
color_offset: 0.05
color_gain: 0.15
color_ramp: 0.0
elastic_amplitude: 0.0
elastic_radius: 8.0
mean: 0.5
std: 0.5
