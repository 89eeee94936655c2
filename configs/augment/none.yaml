# fulgurite train recipe=face augment=none
# Only normalises. The other options list what they change in this one.
_target_: fulgurite.Augment
size: null  # null: the images'
resize: false
antialias: true
crop_area: null  # such as [0.5, 1.0]: a random resized crop
crop_aspect: [0.75, 1.333]
padding: zeros
flip: 0.0
vertical_flip: 0.0
degrees: 0.0
max_shift: 0.0  # pixels
max_zoom: 1.0
shear: 0.0  # degrees
perspective: 0.0
perspective_probability: 0.5
elastic_amplitude: 0.0
elastic_radius: 8.0
color_offset: 0.0
color_gain: 0.0
color_ramp: 0.0
crop_pad: 0.0
crop_pad_area: [0.2, 1.0]
low_resolution: 0.0
low_resolution_scale: [0.2, 1.0]
policy: null  # trivial or rand
policy_ops: 2
policy_magnitude: 9.0
brightness: 0.0
contrast: 0.0
saturation: 0.0
hue: 0.0
jitter_probability: 1.0
grayscale: 0.0
blur: 0.0
blur_sigma: [0.1, 2.0]
solarize: 0.0
solarize_threshold: 0.5
erase: 0.0
erase_area: [0.02, 0.33]
erase_aspect: [0.3, 3.3]
mixup: 0.0
cutmix: 0.0
mix_probability: 1.0
probability: 1.0
mean: 0.5
std: 0.5
