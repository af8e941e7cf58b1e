# Your own model: model.path=mine.py:make.
family: file
