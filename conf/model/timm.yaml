# An image classifier of timm: model.id=NAME.
family: timm
