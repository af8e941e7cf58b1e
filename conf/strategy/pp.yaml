# Pipeline parallelism, with the 1F1B or GPipe schedule.
name: pp
pipeline: auto
