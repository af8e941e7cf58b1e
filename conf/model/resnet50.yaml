# ResNet-50 on 224 x 224 images.
family: resnet
