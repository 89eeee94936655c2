# fulgurite train recipe=face augment=flip
# Only mirrors, as the published settings for millions of faces do.
defaults: [none, _self_]

flip: 0.5
