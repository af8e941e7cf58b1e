# All-gather: every rank gets the chunks of all ranks.
family: collective
kind: all_gather
