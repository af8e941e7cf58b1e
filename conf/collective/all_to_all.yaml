# Every rank sends each of the others a part.
family: collective
kind: all_to_all
