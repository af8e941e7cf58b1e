# All-to-all: every rank sends a different chunk to each rank.
family: collective
kind: all_to_all
