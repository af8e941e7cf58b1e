# @package _global_
# Shorthand for strategy=fsdp executor=compile.
defaults:
  - /strategy/fsdp@strategy
  - override /executor: compile
