# fulgurite train recipe=face margin=cosface_mild
# CosFace for a few thousand identities and a short run.
_target_: fulgurite.MarginSoftmaxLoss
scale: 32.0
m1: 1.0
m2: 0.0
m3: 0.35
slope: clamped
