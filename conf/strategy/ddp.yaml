# DistributedDataParallel: every rank has a full replica.
name: ddp
