# fulgurite train recipe=face margin=cosface
# Subtracts from the cosine: cos θ − m3.
_target_: fulgurite.MarginSoftmaxLoss
scale: 64.0
m1: 1.0
m2: 0.0
m3: 0.4
slope: clamped
