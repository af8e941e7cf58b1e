# Pipeline parallelism, by default with the 1F1B schedule.
name: pp
pipeline: auto
