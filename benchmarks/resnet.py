"""The shapes of ResNet-50's trainable tensors, from its architecture."""

Shapes = dict[str, tuple[int, ...]]

BLOCKS_PER_STAGE = (3, 4, 6, 3)
STEM_WIDTH = 64
EXPANSION = 4
CLASSES = 1000


def resnet50_shapes() -> Shapes:
    shapes = _convolution_with_norm("stem", 3, STEM_WIDTH, kernel=7)
    channels = STEM_WIDTH
    for stage, blocks in enumerate(BLOCKS_PER_STAGE):
        width = STEM_WIDTH * 2**stage
        for block in range(blocks):
            name = f"stage{stage}.block{block}"
            shapes |= _convolution_with_norm(f"{name}.reduce", channels, width, kernel=1)
            shapes |= _convolution_with_norm(f"{name}.spatial", width, width, kernel=3)
            shapes |= _convolution_with_norm(f"{name}.expand", width, width * EXPANSION, kernel=1)
            if block == 0:
                shapes |= _convolution_with_norm(f"{name}.shortcut", channels, width * EXPANSION, kernel=1)
            channels = width * EXPANSION
    return shapes | {"head.weight": (CLASSES, channels), "head.bias": (CLASSES,)}


def _convolution_with_norm(name: str, inputs: int, outputs: int, *, kernel: int) -> Shapes:
    return {
        f"{name}.weight": (outputs, inputs, kernel, kernel),
        f"{name}.scale": (outputs,),
        f"{name}.shift": (outputs,),
    }
