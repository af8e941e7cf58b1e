# Your own operator: op.path=mine.py:make.
family: file
