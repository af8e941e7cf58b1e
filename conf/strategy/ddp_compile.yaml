# @package _global_
# Short for strategy=ddp executor=compile.
defaults:
  - /strategy/ddp@strategy
  - override /executor: compile
