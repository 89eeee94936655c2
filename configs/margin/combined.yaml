# fulgurite train recipe=face margin=combined
# A mix: cos(m1·θ + m2) − m3.
defaults: [none, _self_]

m2: 0.3
m3: 0.2
