# fulgurite train recipe=face margin=arcface
# Adds to the angle: cos(θ + m2).
_target_: fulgurite.MarginSoftmaxLoss
scale: 64.0
m1: 1.0
m2: 0.5
m3: 0.0
slope: clamped
