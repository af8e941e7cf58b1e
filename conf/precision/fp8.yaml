# bf16-mixed, with the linear layers in FP8 through torchao.
name: fp8
