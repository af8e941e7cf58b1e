# DistributedDataParallel: a full copy on every rank.
name: ddp
