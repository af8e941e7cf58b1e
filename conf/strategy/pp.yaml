# A pipeline, on the 1F1B or the GPipe schedule.
name: pp
pipeline: auto
