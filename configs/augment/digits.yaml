# fulgurite train recipe=classify augment=digits
# For handwriting of about 16×16 pixels: a smooth warp of about 0.6 pixels, and never a mirror.
defaults: [none, _self_]

degrees: 8.0
max_shift: 1.0  # pixels
max_zoom: 1.1
elastic_amplitude: 2.0
elastic_radius: 3.0
