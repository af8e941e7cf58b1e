# bf16-mixed on a GPU (fp16-mixed before Ampere), fp32 on the CPU.
name: auto
