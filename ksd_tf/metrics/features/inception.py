"""The Inception network of 2015, on which published FID and IS are measured."""

import tensorflow as tf
from keras import ops
from tensorflow import Tensor

from ksd_tf.pretrained.operations import apply_conv2d, fold_batch_norm
from ksd_tf.pretrained.weights import Weights


def extract_features(images: Tensor, weights: Weights) -> dict[str, Tensor]:
    """Return `features` (B, 2048) and `logits` for RGB images (B, H, W, 3) from 0 to 255."""

    def apply_layer(x: Tensor, name: str, stride: int = 1, pad: bool = True) -> Tensor:
        kernel, bias = fold_batch_norm(weights, f"{name}.conv", f"{name}.bn", 1e-3)
        return ops.relu(apply_conv2d(x, kernel, bias, stride, pad=pad and stride == 1))

    def apply_branch(x: Tensor, name: str, depth: int, last_stride: int = 1) -> Tensor:
        for number in range(1, depth + 1):
            x = apply_layer(x, f"{name}_{number}", last_stride if number == depth else 1)
        return x

    def apply_fork(x: Tensor, name: str) -> list[Tensor]:
        return [apply_layer(x, f"{name}a"), apply_layer(x, f"{name}b")]

    def apply_mixed_block(x: Tensor, block: str, *middle: Tensor) -> Tensor:
        # The 2015 graph, unlike later ones, takes the maximum in its last block.
        pool = ops.max_pool if block == "Mixed_7c" else ops.average_pool
        pooled = apply_layer(pool(x, 3, 1, "same"), f"{block}.branch_pool")
        return ops.concatenate([apply_layer(x, f"{block}.branch1x1"), *middle, pooled], axis=-1)

    def apply_reduction(x: Tensor, *branches: Tensor) -> Tensor:
        return ops.concatenate([*branches, ops.max_pool(x, 3, 2)], axis=-1)

    # TensorFlow 1's resize, without half-pixel centers, is part of the published protocol.
    x = (tf.raw_ops.ResizeBilinear(images=images, size=(299, 299)) - 128) / 128
    x = apply_layer(
        apply_layer(apply_layer(x, "Conv2d_1a_3x3", 2), "Conv2d_2a_3x3", pad=False), "Conv2d_2b_3x3"
    )
    x = apply_layer(apply_layer(ops.max_pool(x, 3, 2), "Conv2d_3b_1x1"), "Conv2d_4a_3x3", pad=False)
    x = ops.max_pool(x, 3, 2)
    for b in ("Mixed_5b", "Mixed_5c", "Mixed_5d"):
        x = apply_mixed_block(
            x, b, apply_branch(x, f"{b}.branch5x5", 2), apply_branch(x, f"{b}.branch3x3dbl", 3)
        )
    x = apply_reduction(
        x, apply_layer(x, "Mixed_6a.branch3x3", 2), apply_branch(x, "Mixed_6a.branch3x3dbl", 3, 2)
    )
    for b in ("Mixed_6b", "Mixed_6c", "Mixed_6d", "Mixed_6e"):
        x = apply_mixed_block(
            x, b, apply_branch(x, f"{b}.branch7x7", 3), apply_branch(x, f"{b}.branch7x7dbl", 5)
        )
    x = apply_reduction(
        x,
        apply_branch(x, "Mixed_7a.branch3x3", 2, 2),
        apply_branch(x, "Mixed_7a.branch7x7x3", 4, 2),
    )
    for b in ("Mixed_7b", "Mixed_7c"):
        single = apply_fork(apply_branch(x, f"{b}.branch3x3", 1), f"{b}.branch3x3_2")
        double = apply_fork(apply_branch(x, f"{b}.branch3x3dbl", 2), f"{b}.branch3x3dbl_3")
        x = apply_mixed_block(x, b, *single, *double)
    features = ops.mean(x, axis=(1, 2))
    # The original Inception Score leaves out the bias.
    return {"features": features, "logits": ops.matmul(features, weights["fc.weight"].T)}
