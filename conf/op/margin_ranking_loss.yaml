# Margin ranking loss.
family: loss
kind: margin_ranking_loss
extras: [flaggems]
