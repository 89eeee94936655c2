# fulgurite train recipe=face augment=none
# Only normalises. The other options list what they change in this one.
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
size: null  # null: the images'
resize: false
crop_area: null  # such as [0.5, 1.0]: a random resized crop
crop_aspect: [0.75, 1.333]
padding: zeros
erase: 0.0
erase_area: [0.02, 0.33]
erase_aspect: [0.3, 3.3]
probability: 1.0
mean: 0.5
std: 0.5
