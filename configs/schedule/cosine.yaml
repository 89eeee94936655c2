# fulgurite train recipe=face schedule=cosine
# Half a cosine to 0.
defaults: [linear, _self_]

decay: cosine
