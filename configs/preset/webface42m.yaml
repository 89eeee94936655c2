# @package _global_
# fulgurite train preset=webface42m data.root=PATH
# arcface_torch's wf42m_pfc02_32gpus_r50_bs4k for WebFace42M, 2,059,906 identities, on all GPUs of the machine.
# It was published for 32 GPUs of 128 images. optimizer.lr is scaled to this run's images a step.
defaults: [webface4m, _self_]

reference_batch: 4096

head:
  sample_rate: 0.2

optimizer:
  lr: 0.4

schedule:
  warmup_epochs: 2.0
