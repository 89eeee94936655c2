# fulgurite train recipe=face margin=combined
# A mix: cos(m1·θ + m2) − m3.
_target_: fulgurite.MarginSoftmaxLoss
scale: 64.0
m1: 1.0
m2: 0.3
m3: 0.2
slope: clamped
