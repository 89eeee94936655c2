# fulgurite train recipe=face margin=cosface_mild
# CosFace for a few thousand identities and a short run.
defaults: [none, _self_]

scale: 32.0
m3: 0.35
