# fulgurite train recipe=face margin=sphereface
# Multiplies the angle: cos(m1·θ).
_target_: fulgurite.MarginSoftmaxLoss
scale: 64.0
m1: 1.35
m2: 0.0
m3: 0.0
slope: clamped
