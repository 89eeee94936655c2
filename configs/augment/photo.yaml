# fulgurite train recipe=classify augment=photo
# For ordinary photos: crops that keep the proportions, mirrors, a little colour, and erasing.
defaults: [none, _self_]

flip: 0.5
color_offset: 0.015
color_gain: 0.04
crop_area: [0.4, 1.0]
crop_aspect: [1.0, 1.0]  # in the recipes, relative to the output's shape
padding: reflect
erase: 0.25
erase_area: [0.02, 0.2]
