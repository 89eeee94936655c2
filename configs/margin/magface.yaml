# fulgurite train recipe=face margin=magface
# m2 rises with the embedding's norm, which learns the image's quality. Norms must start above min_norm.
_target_: fulgurite.MagFaceLoss
scale: 64.0
min_margin: 0.45
max_margin: 0.8
min_norm: 10.0
max_norm: 110.0
regularization: 35.0
easy_margin: true  # no margin for a sample more than 90° from its centre
slope: clamped
