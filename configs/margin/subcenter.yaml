# fulgurite train recipe=face margin=subcenter
# ArcFace with three centres a class, of which the nearest counts. For noisy labels.
defaults: [none, _self_]

m2: 0.5
sub_centers: 3
