# @package _global_
# Shorthand for strategy=ddp executor=compile.
defaults:
  - /strategy/ddp@strategy
  - override /executor: compile
