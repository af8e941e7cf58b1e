# FlexAttention, compared with torch's default SDPA backend.
family: attention
backends: [flex]
