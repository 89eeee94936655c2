# fulgurite train recipe=face margin=arcface
# Adds to the angle: cos(θ + m2).
defaults: [none, _self_]

m2: 0.5
