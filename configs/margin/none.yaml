# fulgurite train recipe=face margin=none
# A plain softmax over scaled cosines.
_target_: fulgurite.MarginSoftmaxLoss
scale: 64.0
m1: 1.0
m2: 0.0
m3: 0.0
slope: clamped
