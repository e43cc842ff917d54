"""One step of the paper's networks in PyTorch, channels last. Prints milliseconds."""

import argparse
import time
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

BATCH_SIZE, LATENT_SIZE, OUTPUT_DIM, WIDTHS = 64, 128, 16, (64, 128, 256, 512)
ROUNDS = 10


def build_generator():
    layers = [nn.Linear(LATENT_SIZE, 16 * WIDTHS[-1]), nn.Unflatten(1, (WIDTHS[-1], 4, 4))]
    for wide, narrow in pairwise(reversed(WIDTHS)):
        upsample = nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)
        layers += [upsample, nn.BatchNorm2d(narrow), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(WIDTHS[0], 3, 3, 1, 1), nn.Tanh())


def build_discriminator():
    shapes = [(3, WIDTHS[0], 3, 1)]
    for narrow, wide in pairwise(WIDTHS):
        shapes += [(narrow, wide, 4, 2), (wide, wide, 3, 1)]
    layers = [layer for shape in shapes for layer in (nn.Conv2d(*shape, 1), nn.LeakyReLU(0.1))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * WIDTHS[-1], OUTPUT_DIM))


def compute_ksd(outputs, lower=0.0, upper=None):
    squared_distances = torch.pdist(outputs.float()).square().clamp(lower, upper)
    return (torch.exp(-squared_distances / 2) * (OUTPUT_DIM - squared_distances)).mean()


def create_step(device, mode):
    """Return a function that updates the discriminator, and then the generator."""
    generator, discriminator = (
        build().to(device, memory_format=torch.channels_last)
        for build in (build_generator, build_discriminator)
    )
    for layer in discriminator:
        if hasattr(layer, "weight"):
            spectral_norm(layer)  # the cheaper of the two norms
    real = torch.rand(BATCH_SIZE, 3, 32, 32).to(device, memory_format=torch.channels_last)
    has_bfloat16 = device == "cuda" or torch.cpu._is_avx512_bf16_supported()

    def compute_discriminator_loss(latents):
        with torch.autocast(device, torch.bfloat16, enabled=has_bfloat16):
            with torch.no_grad():
                fake = generator(latents)
            real_outputs, fake_outputs = discriminator(torch.cat([real, fake])).chunk(2)
        return compute_ksd(real_outputs, upper=2.0) - compute_ksd(fake_outputs, lower=0.5)

    def compute_generator_loss(latents):
        with torch.autocast(device, torch.bfloat16, enabled=has_bfloat16):
            outputs = discriminator(generator(latents))
        return compute_ksd(outputs)

    updates = [
        (
            network,
            loss_fn if mode == "eager" else torch.compile(loss_fn, mode=mode),
            torch.optim.Adam(network.parameters(), 2e-4, (0.5, 0.999), fused=True),
        )
        for network, loss_fn in (
            (discriminator, compute_discriminator_loss),
            (generator, compute_generator_loss),
        )
    ]
    discriminator_weights = list(discriminator.parameters())

    def run_step():
        for network, loss_fn, optimizer in updates:
            torch.compiler.cudagraph_mark_step_begin()
            for weight in discriminator_weights:  # skip the gradients that no update reads
                weight.requires_grad_(network is discriminator)
            loss_fn(torch.randn(BATCH_SIZE, LATENT_SIZE, device=device)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--mode", default="eager", help="eager, or a mode of torch.compile")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    run_step, is_gpu = create_step(arguments.device, arguments.mode), arguments.device == "cuda"
    step_count, durations = 50 if is_gpu else 1, []
    for _ in range(ROUNDS):  # the first includes compilation
        start = time.perf_counter()
        for _ in range(step_count):
            run_step()
        if is_gpu:
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    print(1000 * min(durations) / step_count)


if __name__ == "__main__":
    main()
