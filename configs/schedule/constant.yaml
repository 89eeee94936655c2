# fulgurite train recipe=face schedule=constant
# No decay.
defaults: [linear, _self_]

decay: constant
