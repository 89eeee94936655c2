# fulgurite train recipe=wsddn refinement=mist
# Each head learns from several well separated boxes a class, picked as in MIST.
# The weights are our own, for frozen features: docs/wsddn.md compares them with the published ones.
heads: 3
start_batch: 100
top_share: 0.15
floor: 0.8
guided: true
objectness: true
balanced: true
near_miss_weight: 4.0
regression: 1.0
weight: 3.0
