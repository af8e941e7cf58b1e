# @package _global_
# Short for strategy=fsdp executor=compile.
defaults:
  - /strategy/fsdp@strategy
  - override /executor: compile
