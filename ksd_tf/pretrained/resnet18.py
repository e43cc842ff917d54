"""The convolutional stages of ResNet-18 (He et al., 2016)."""

from collections.abc import Callable, Iterator

from keras import ops
from tensorflow import Tensor

from ksd_tf.pretrained.operations import apply_conv2d, fold_batch_norm
from ksd_tf.pretrained.weights import Weights


def iterate_resnet18_stages(
    x: Tensor, weights: Weights, convolve: Callable[..., Tensor] = apply_conv2d
) -> Iterator[Tensor]:
    """Yield the four stages' outputs, at strides 4 to 32, for standardized images (B, H, W, 3)."""

    def apply_conv(x: Tensor, name: str, norm_name: str, stride: int = 1) -> Tensor:
        return convolve(x, *fold_batch_norm(weights, name, norm_name, 1e-5), stride)

    x = ops.relu(apply_conv(x, "conv1", "bn1", 2))
    x = ops.max_pool(ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2)
    for stage in range(1, 5):
        for index in range(2):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            branch = ops.relu(apply_conv(x, f"{block}.conv1", f"{block}.bn1", stride))
            if stride > 1:
                x = apply_conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = ops.relu(apply_conv(branch, f"{block}.conv2", f"{block}.bn2") + x)
        yield x
