# fulgurite train recipe=face trainer=ddp
# A process for each GPU; data.batch_size is per process.
defaults: [auto, _self_]

devices: auto
strategy: ddp
