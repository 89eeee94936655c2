# fulgurite train recipe=face augment=elastic
# Moderate, plus a smooth warp of about 1.4 pixels.
defaults: [none, _self_]

flip: 0.5
degrees: 10.0
max_shift: 4.0  # pixels
max_zoom: 1.09
color_offset: 0.025
color_gain: 0.075
elastic_amplitude: 5.0
