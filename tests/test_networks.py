import gc
import math
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from ksd_tf import networks
from ksd_tf.inference.variables import get_named_variables
from ksd_tf.networks.convolution import convolve, convolve_transposed
from ksd_tf.networks.equalized import BilinearUpsampling, ModulatedConv2D
from ksd_tf.networks.layers import BatchNorm, ConvBatchNorm, ToImage
from ksd_tf.networks.sampler import pack_inputs
from ksd_tf.networks.upsampling import to_transposed_kernel

rng = np.random.default_rng(0)


def run_power_iteration(layer, shape):
    keras.utils.set_random_seed(0)
    layer.build((None, *shape))
    iterate = tf.function(lambda: layer.get_normalized_kernel(training=True))
    for _ in range(1000):
        iterate()
    return layer


@pytest.mark.parametrize("stride", [1, 2])
def test_operator_norm_against_an_svd(stride):
    layer = run_power_iteration(
        networks.SpectralConv2D(3, stride + 2, stride, form="operator", gain=2), (4, 4, 2)
    )
    matrix = layer(np.eye(32, dtype="f4").reshape(32, 4, 4, 2)).numpy().reshape(32, -1)
    assert np.linalg.norm(matrix, 2) == pytest.approx(2, rel=1e-3)


def test_kernel_norm_and_its_gradient_against_an_svd():
    layer = run_power_iteration(networks.SpectralConv2D(5, 3, form="kernel", gain=3), (4, 4, 2))
    probe = rng.normal(size=(18, 5)).astype("f4")
    with tf.GradientTape(persistent=True) as tape:
        matrix = tf.reshape(layer.kernel, (18, 5))
        expected = 3 * matrix / tf.linalg.svd(matrix)[0][0]
        actual = tf.reshape(layer.get_normalized_kernel(), (18, 5))
        sums = [tf.reduce_sum(kernel * probe) for kernel in (actual, expected)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(*(tape.gradient(s, layer.kernel) for s in sums), atol=1e-3)


def test_master_weights_keep_small_updates_under_mixed_precision():
    layer = networks.SpectralDense(4, dtype="mixed_bfloat16")
    assert layer(tf.ones((2, 3))).dtype == tf.bfloat16
    before = layer.kernel.numpy()
    for _ in range(50):
        layer.kernel.assign_add(tf.fill((3, 4), 1e-4))
        layer(tf.ones((2, 3)), training=True)
    np.testing.assert_allclose(layer.kernel.numpy() - before, 5e-3, rtol=1e-3)


@pytest.mark.parametrize(("transposed", "stride"), [(False, 1), (False, 2), (True, 2)])
@pytest.mark.parametrize(
    ("dtype", "width", "tolerance"), [("bfloat16", 5, 0.03), ("float32", 128, 1e-4)]
)
def test_fast_gradients_of_both_orders_match_float64(transposed, stride, dtype, width, tolerance):
    x = rng.normal(size=(3, 4, 4, width))
    kernel = rng.normal(size=(stride + 2, stride + 2, width, width)) / (4 * width**0.5)

    def compute_gradients(dtype):
        inputs = [tf.cast(x, dtype), tf.cast(kernel, dtype)]
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                y = tf.tanh((convolve_transposed if transposed else convolve)(*inputs, stride))
            first = inner.gradient(y, inputs)
            square = first[0] ** 2
        return [tf.cast(g, "float32") for g in (*first, outer.gradient(square, inputs[1]))]

    fast = tf.function(compute_gradients).get_concrete_function(dtype)
    # Only the custom kernel gradient emits a Transpose op.
    assert "Transpose" in {operation.type for operation in fast.graph.get_operations()}
    for actual, expected in zip(fast(), compute_gradients("float64"), strict=True):
        assert tf.norm(actual - expected) < tolerance * tf.norm(expected)


def test_a_traced_gradient_does_not_leak_its_graph():
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = convolve(x, tf.ones((3, 3, 1, 1), x.dtype), 1)
        return tape.gradient(y, x)

    spec = tf.TensorSpec((2, 4, 4, 1), "bfloat16")
    graph = weakref.ref(tf.function(gradient, autograph=False).get_concrete_function(spec).graph)
    gc.collect()
    gc.collect()  # the first pass frees the function, which then releases its graph
    assert graph() is None


def test_fused_batch_norm_matches_keras():
    x = rng.normal(2, 3, (4, 2, 2, 3)).astype("f4")
    fused, stock = BatchNorm(), keras.layers.BatchNormalization(momentum=0.9)
    np.testing.assert_allclose(fused(x, training=True), stock(x, training=True), atol=1e-5)
    np.testing.assert_allclose(fused.get_weights(), stock.get_weights(), atol=1e-5)


@pytest.mark.parametrize("upsample_factor", [1, 2])
def test_folded_batch_norm_matches_the_training_path(upsample_factor):
    layer, x = (
        ConvBatchNorm(5, upsample_factor + 2, upsample_factor),
        rng.normal(1, 2, (4, 4, 4, 3)).astype("f4"),
    )
    layer(x)
    layer.norm.momentum = 0.0
    layer.norm.gamma.assign(rng.normal(size=5))
    np.testing.assert_allclose(layer(x, training=True), layer(x), atol=1e-4)


def test_fused_kernels_equal_upsampling_then_convolving():
    x = rng.normal(size=(2, 4, 4, 3)).astype("f4")
    upsampled = x.repeat(2, axis=1).repeat(2, axis=2)
    kernel = rng.normal(size=(3, 3, 5, 3)).astype("f4")
    expected = tf.nn.conv2d(upsampled, kernel[::-1, ::-1].swapaxes(2, 3) / 2, 1, "SAME")
    actual = convolve_transposed(tf.constant(x), to_transposed_kernel(tf.constant(kernel)), 2)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    actual = (layer := ToImage(2))(x)
    np.testing.assert_allclose(
        actual, tf.nn.conv2d(upsampled, layer.kernel / 2, 1, "SAME"), atol=1e-5
    )


@pytest.mark.parametrize("architecture", ["dcgan", "compact", "resnet", "style"])
@pytest.mark.parametrize(("size", "channels", "classes"), [(16, 1, 0), (80, 4, 2), (256, 3, 0)])
def test_shapes(architecture, size, channels, classes):
    blueprint = networks.Blueprint(
        architecture=architecture, resolution=size, channels=channels, classes=classes,
        width=2, outputs=5, attention=bool(classes),
    )  # fmt: skip
    label = tf.constant([0, 1]) if classes else None
    images = networks.generator(blueprint)(pack_inputs(tf.ones((2, 128)), label))
    assert images.shape == (2, size, size, channels)
    assert networks.discriminator(blueprint)(pack_inputs(images, label)).shape == (2, 5)


def test_the_papers_networks_have_the_published_layers():
    blueprint = networks.Blueprint()
    kernels = [
        [tuple(w.shape) for w in build(blueprint).weights if w.name == "kernel"]
        for build in (networks.generator, networks.discriminator)
    ]
    assert kernels[0] == [
        (128, 8192),
        (4, 4, 256, 512),
        (4, 4, 128, 256),
        (4, 4, 64, 128),
        (3, 3, 64, 3),
    ]
    assert [shape[-1] for shape in kernels[1]] == [64, 128, 128, 256, 256, 512, 512, 16]
    gains = [
        layer.gain for layer in networks.discriminator(blueprint).layers if hasattr(layer, "gain")
    ]
    assert math.prod(gains) == pytest.approx(64)


def test_networks_survive_keras_saving():
    blueprint = networks.Blueprint(architecture="compact", width=2, classes=2, attention=True)
    for build, x in (
        (networks.generator, tf.ones((1, 128))),
        (networks.discriminator, tf.ones((1, 32, 32, 3))),
    ):
        (model := build(blueprint)).save("model.keras")
        inputs = [x, tf.constant([1])]
        np.testing.assert_allclose(keras.saving.load_model("model.keras")(inputs), model(inputs))


def test_latents_of_neighboring_seeds_are_independent_normals():
    latents = networks.latents_from_seeds(np.arange(4000), 32).numpy()
    assert stats.kstest(latents.ravel(), "norm").pvalue > 0.001
    correlations = np.corrcoef(np.hstack([latents[:-1], latents[1:]]).T) - np.eye(64)
    assert np.abs(correlations).max() < 5 / 4000**0.5


@pytest.mark.parametrize(
    "architecture", ["dcgan", "compact", "patch", "mixture", "palette", "resnet", "style"]
)
@pytest.mark.parametrize(("width", "height"), [(48, 32), (144, 176)])
def test_non_square_shapes(architecture, width, height):
    blueprint = networks.Blueprint(
        architecture=architecture, resolution=f"{width}x{height}", width=1, spectral_norm="kernel"
    )
    images = networks.generator(blueprint)(tf.ones((2, 128)))
    assert images.shape == (2, height, width, 3)
    assert networks.discriminator(blueprint)(images).shape[1] % 16 == 0


@pytest.mark.parametrize("upsample", [False, True])
def test_modulated_convolution_matches_per_image_kernels(upsample):
    x, w = rng.normal(size=(2, 4, 4, 3)).astype("f4"), rng.normal(size=(2, 6)).astype("f4")
    actual = (layer := ModulatedConv2D(5, 3, upsample=upsample))([x, w])
    kernel = layer.kernel.numpy()
    if upsample:
        x, kernel = x.repeat(2, axis=1).repeat(2, axis=2), kernel[::-1, ::-1].swapaxes(2, 3)
    for index, style in enumerate(1 + w @ layer.affine.kernel.numpy() / math.sqrt(6)):
        modulated = kernel * style[:, None]
        modulated /= np.sqrt(np.square(modulated).sum(axis=(0, 1, 2)))
        expected = tf.nn.conv2d(x[[index, index]], modulated, 1, "SAME")[0]
        np.testing.assert_allclose(actual[index], expected, atol=1e-4)


def test_bilinear_upsampling_matches_resize_in_the_interior():
    x = rng.normal(size=(2, 4, 6, 3)).astype("f4")
    actual, expected = BilinearUpsampling()(x), tf.image.resize(x, (8, 12))
    np.testing.assert_allclose(actual[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1], atol=1e-5)


def test_registered_names_of_saved_layers_are_unchanged():
    """Released .keras files find the class by the first name, and its weights by the second."""
    for layer, name in ((ConvBatchNorm, "NormalisedConv"), (ToImage, "ToPixels")):
        assert (keras.saving.get_registered_name(layer), layer.__name__) == (f"ksd_tf>{name}", name)


def get_variable_shapes(architecture, feature_discriminator):
    blueprint = networks.Blueprint(
        architecture=architecture, feature_discriminator=feature_discriminator,
        resolution=16, width=2, classes=2, spectral_norm="kernel",
    )  # fmt: skip
    return sorted(
        f"{build.__name__}/{name} {tuple(variable.shape)}"
        for build in (networks.generator, networks.discriminator)
        for name, variable in get_named_variables(build(blueprint)).items()
    )


@pytest.mark.parametrize(
    ("architecture", "backbone"),
    [("style", "none"), ("patch", "resnet18"), ("mixture", "none"), ("palette", "none")],
)
def test_variables_are_those_of_released_checkpoints(architecture, backbone, request):
    """Changing a name or a shape needs a new format version and a migration."""
    if backbone != "none":
        request.getfixturevalue("real_data")  # the backbone is a download
    path = Path(__file__).parent / f"fixtures/{architecture}-variables.txt"
    assert get_variable_shapes(architecture, backbone) == path.read_text().splitlines()
