"""Operators: `specs` describes them without torch, and each other module builds one family."""
