# FlexAttention beside torch's own choice of kernel.
family: attention
backends: [flex]
