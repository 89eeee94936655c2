# fulgurite train recipe=face margin=sphereface
# Multiplies the angle: cos(m1·θ).
defaults: [none, _self_]

m1: 1.35
