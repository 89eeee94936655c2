# fulgurite train recipe=face margin=cosface
# Subtracts from the cosine: cos θ − m3.
defaults: [none, _self_]

m3: 0.4
