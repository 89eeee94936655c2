# fulgurite train recipe=classify augment=photo
# For ordinary photos: crops that keep the proportions, mirrors, a little colour, and erasing.
_target_: fulgurite.Augment
flip: 0.5
degrees: 0.0
max_shift: 0.0  # pixels
max_zoom: 1.0
color_offset: 0.015
color_gain: 0.04
color_ramp: 0.0
elastic_amplitude: 0.0
elastic_radius: 8.0
size: null  # null: the images'
resize: false
crop_area: [0.4, 1.0]
crop_aspect: [1.0, 1.0]  # in the recipes, relative to the output's shape
padding: reflect
erase: 0.25
erase_area: [0.02, 0.2]
erase_aspect: [0.3, 3.3]
probability: 1.0
mean: 0.5
std: 0.5
