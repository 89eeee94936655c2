# fulgurite train recipe=face margin=elasticface_cos
# CosFace with m3 drawn for each sample.
defaults: [elasticface, _self_]

m2: 0.0
m3: 0.35
